#include "verify/placement.hpp"

#include "core/operands.hpp"

namespace foveal::verify {

Tensor Output::view(Tensor layout) const {
  layout.data = const_cast<std::byte*>(bytes.data()) + start;
  return layout;
}

Placement::Placement(const Memory& memory, Device device, Context context)
    : memory_(&memory),
      device_(device),
      backend_(&backend_for(device.kind)),
      context_(std::move(context)) {
  for (const Block& block : memory.blocks()) {
    copies_.push_back(allocate_exactly(block.bytes, device_, context_));
    backend_->copy(copies_.back().get(), block.data(), block.bytes, device_, context_);
  }
}

Tensor Placement::operator()(Tensor host) const {
  const size_t index = memory_->block_of(host);
  const std::byte* origin = memory_->blocks().at(index).data();
  host.data = copies_[index].get() + (static_cast<std::byte*>(host.data) - origin);
  host.device = device_;
  return host;
}

Call Placement::operator()(Call host) const {
  for_each_input(host, [&](std::string_view /*name*/, Tensor& input) { input = (*this)(input); });
  if (host.out) host.out = (*this)(*host.out);
  if (host.lse) host.lse = (*this)(*host.lse);
  if (host.out_scales) host.out_scales = (*this)(*host.out_scales);
  return host;
}

void Placement::refresh(const Tensor& host) const {
  const size_t index = memory_->block_of(host);
  const Block& block = memory_->blocks().at(index);
  backend_->copy(copies_[index].get(), block.data(), block.bytes, device_, context_);
}

Output Placement::collect(const Tensor& host) const {
  const size_t index = memory_->block_of(host);
  const Block& block = memory_->blocks().at(index);
  Output output{std::vector<std::byte>(block.bytes),
                static_cast<std::byte*>(host.data) - block.data()};
  backend_->copy(output.bytes.data(), copies_[index].get(), block.bytes, device_, context_);
  refresh(host);
  return output;
}

Results Placement::collect(const Call& host) const {
  return {host.out ? collect(*host.out) : Output{}, host.lse ? collect(*host.lse) : Output{}};
}

}  // namespace foveal::verify
