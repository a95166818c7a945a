#include "webgpu/imports.hpp"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <span>

#include "webgpu/native/api.hpp"

namespace foveal::verify {
namespace {

using webgpu::wgpu;

/// A shared object or a program, as it is loaded.
struct Image {
  Elf64_Addr base = 0;
  std::span<const Elf64_Phdr> segments;

  [[nodiscard]] bool has(Elf64_Word segment_type, Elf64_Addr address) const {
    return std::ranges::any_of(segments, [&](const Elf64_Phdr& segment) {
      return segment.p_type == segment_type && address - base - segment.p_vaddr < segment.p_memsz;
    });
  }

  /// Some loaders have added the base to the dynamic section's addresses, and some have not.
  template <class T>
  [[nodiscard]] const T* at(Elf64_Addr address) const {
    return reinterpret_cast<const T*>(has(PT_LOAD, address) ? address : base + address);
  }

  [[nodiscard]] std::map<Elf64_Sxword, Elf64_Xword> dynamic_section() const {
    std::map<Elf64_Sxword, Elf64_Xword> values;
    const auto segment = std::ranges::find(segments, Elf64_Word{PT_DYNAMIC}, &Elf64_Phdr::p_type);
    if (segment == segments.end()) return values;
    for (const auto* entry = at<Elf64_Dyn>(segment->p_vaddr); entry->d_tag != DT_NULL; ++entry) {
      values[entry->d_tag] = entry->d_un.d_val;
    }
    return values;
  }

  [[nodiscard]] bool store(Elf64_Addr slot, void* value) const {
    const auto page_bytes = static_cast<Elf64_Addr>(getpagesize());
    const Elf64_Addr page = slot / page_bytes * page_bytes;
    const auto allow = [&](int access) {
      const bool is_sealed = has(PT_GNU_RELRO, page + page_bytes - 1);
      return !is_sealed || mprotect(reinterpret_cast<void*>(page), page_bytes, access) == 0;
    };
    if (!allow(PROT_READ | PROT_WRITE)) return false;
    *reinterpret_cast<void**>(slot) = value;
    return allow(PROT_READ);
  }
};

Image image_of_wgpu() {
  const auto visit = [](dl_phdr_info* info, size_t /*size*/, void* found) {
    const Image image{info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}};
    if (!image.has(PT_LOAD, reinterpret_cast<Elf64_Addr>(wgpu().QueueSubmit))) return 0;
    *static_cast<Image*>(found) = image;
    return 1;
  };
  // Loads the library, which cannot be done during the walk.
  wgpu();
  Image image;
  dl_iterate_phdr(visit, &image);
  return image;
}

}  // namespace

bool redirect_import(std::string_view name, void* replacement) {
  const Image image = image_of_wgpu();
  auto dynamic = image.dynamic_section();
  const auto* symbols = image.at<Elf64_Sym>(dynamic[DT_SYMTAB]);
  const auto* names = image.at<char>(dynamic[DT_STRTAB]);
  bool is_redirected = false;
  for (const auto& [table, bytes] : {std::pair{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}}) {
    for (const Elf64_Rela& relocation :
         std::span(image.at<Elf64_Rela>(dynamic[table]), dynamic[bytes] / sizeof(Elf64_Rela))) {
      if (name != names + symbols[ELF64_R_SYM(relocation.r_info)].st_name) continue;
      is_redirected |= image.store(image.base + relocation.r_offset, replacement);
    }
  }
  return is_redirected;
}

}  // namespace foveal::verify
