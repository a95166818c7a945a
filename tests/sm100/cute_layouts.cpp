// The kernel's descriptors and addresses, and the model's reading of them, each against what CuTe
// computes on the host. So the two cannot share a mistake.
#include <gtest/gtest.h>

#include <cute/tensor.hpp>
// The atoms need the header above.
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>

#include "cuda/sm100/shapes.hpp"
#include "model/layouts.hpp"

namespace {

namespace kernel = foveal::cuda::sm100;
namespace model = foveal::model;
using namespace cute;
using kernel::Summed;
using model::Cell;
using UMMA::Major;

constexpr Major major_of(Summed summed) { return summed == Summed::tokens ? Major::MN : Major::K; }

template <class T, int Rows, int Columns, Summed Right>
void expect_instruction() {
  constexpr bool kIsBFloat = std::is_same_v<T, bfloat16_t>;
  const uint32_t bits =
      UMMA::make_instr_desc<T, T, float, Rows, Columns, Major::K, major_of(Right)>().desc_;
  EXPECT_EQ(kernel::instruction_descriptor(kIsBFloat, Rows, Columns, Right), bits);
  const model::Instruction read{bits};
  EXPECT_TRUE(read.is_modelled());
  EXPECT_EQ(read.is_bf16(), kIsBFloat);
  EXPECT_EQ(read.rows(), Rows);
  EXPECT_EQ(read.columns(), Columns);
  EXPECT_EQ(read.right_is_mn_major(), Right == Summed::tokens);
}

template <class T, int Rows>
void expect_instructions() {
  expect_instruction<T, Rows, Rows, Summed::channels>();
  expect_instruction<T, Rows, 64, Summed::tokens>();
  expect_instruction<T, Rows, 128, Summed::tokens>();
}

TEST(CuteLayouts, InstructionDescriptors) {
  expect_instructions<half_t, 64>();
  expect_instructions<half_t, 128>();
  expect_instructions<bfloat16_t, 64>();
  expect_instructions<bfloat16_t, 128>();
}

TEST(CuteLayouts, TheModelRefusesOtherInstructions) {
  using UMMA::make_instr_desc;
  constexpr Major kK = Major::K;
  for (const uint32_t bits :
       {make_instr_desc<half_t, half_t, half_t, 128, 128, kK, kK>().desc_,
        make_instr_desc<half_t, bfloat16_t, float, 128, 128, kK, kK>().desc_,
        make_instr_desc<half_t, half_t, float, 256, 128, kK, kK>().desc_,
        make_instr_desc<half_t, half_t, float, 128, 128, Major::MN, kK>().desc_,
        make_instr_desc<half_t, half_t, float, 128, 128, kK, kK, UMMA::ScaleIn::Neg>().desc_}) {
    EXPECT_FALSE(model::Instruction{bits}.is_modelled()) << std::hex << bits;
  }
}

/// Stands for shared memory, and the operands lie at an odd multiple of the swizzle's period in it.
alignas(1024) std::array<std::byte, 64 * 1024> shared;
constexpr uint32_t kAddress = 3 * 1024;

template <class Layout>
auto in_shared(Layout layout) {
  return make_tensor(make_smem_ptr(reinterpret_cast<half_t*>(&shared[kAddress])), layout);
}

uint32_t address_of(const half_t& element) {
  return reinterpret_cast<const std::byte*>(&element) - shared.data();
}

/// `slice` is one instruction's operand, as [across the sum, along it].
template <Summed Kind, class Slice>
void expect_matrix(const Slice& slice, uint64_t encoded) {
  // On the host CuTe cannot take an address in shared memory, and says so.
  testing::internal::CaptureStdout();
  UMMA::SmemDescriptor wanted = UMMA::make_umma_desc<major_of(Kind)>(slice);
  testing::internal::GetCapturedStdout();
  wanted.start_address_ = address_of(slice(0, 0)) / 16;
  const model::Matrix read{wanted.desc_};
  EXPECT_TRUE(read.is_modelled());
  for (int mn = 0; mn < size<0>(slice); ++mn) {
    for (int k = 0; k < size<1>(slice); ++k) {
      ASSERT_EQ(read.address(Kind == Summed::tokens, mn, k), address_of(slice(mn, k)));
    }
  }

  // With one panel nothing steps to a next one, and CuTe leaves that stride at zero.
  UMMA::SmemDescriptor given;
  given.desc_ = encoded;
  if (Kind == Summed::tokens && size<0>(slice) == foveal::cuda::kPanelChannels)
    given.leading_byte_offset_ = 0;
  EXPECT_EQ(given.desc_, wanted.desc_);
}

template <int Rows, int Panels>
void expect_matrices() {
  using Channels = Int<Panels * foveal::cuda::kPanelChannels>;
  using Depth = Int<kernel::kProductDepth>;
  constexpr int kPanelBytes = Rows * foveal::cuda::kPanelRowBytes;
  const auto keys =
      in_shared(tile_to_shape(UMMA::Layout_K_SW128_Atom<half_t>{}, Shape<Int<Rows>, Channels>{}));
  const auto values = in_shared(tile_to_shape(UMMA::Layout_MN_SW128_Atom<half_t>{},
                                              Shape<Channels, Int<Rows>>{}, Step<_2, _1>{}));

  // Both are the panels that TMA writes, and that the gatherers write by hand.
  for (int row = 0; row < Rows; ++row) {
    for (int c = 0; c < Channels{}; ++c) {
      const uint32_t in_panel =
          row * foveal::cuda::kPanelRowBytes + (c / 8 ^ row) % 8 * 16 + c % 8 * 2;
      ASSERT_EQ(address_of(keys(row, c)), kAddress + c / 64 * kPanelBytes + in_panel);
      ASSERT_EQ(&values(c, row), &keys(row, c));
    }
  }
  for (int c = 0; c < Channels{}; c += Depth{}) {
    expect_matrix<Summed::channels>(
        local_tile(keys, Shape<Int<Rows>, Depth>{}, make_coord(0, c / Depth{})),
        kernel::channel_slice(kAddress + c / 64 * kPanelBytes, c % 64));
  }
  for (int row = 0; row < Rows; row += Depth{}) {
    expect_matrix<Summed::tokens>(
        local_tile(values, Shape<Channels, Depth>{}, make_coord(0, row / Depth{})),
        kernel::token_slice(kAddress, row, kPanelBytes));
  }
}

TEST(CuteLayouts, MatricesInSharedMemory) {
  expect_matrices<64, 1>();
  expect_matrices<64, 2>();
  expect_matrices<128, 1>();
  expect_matrices<128, 2>();
}

/// The cell of each register of each thread. `registers` is the atom's layout on that side.
template <class Atom, class Layout>
void expect_cells(Layout registers, Cell (*modelled)(int, int)) {
  const typename Copy_Traits<Atom>::ValID bit_address;
  for (int thread = 0; thread < 32; ++thread) {
    for (int index = 0; index < size<1>(registers) / 32; ++index) {
      ASSERT_EQ(modelled(thread, index), Cell::at(bit_address(registers(thread, index * 32)) / 32));
    }
  }
}

TEST(CuteLayouts, LoadsAndStores) {
  using Load = SM100_TMEM_LOAD_16dp256b8x;
  using Store = SM100_TMEM_STORE_16dp256b8x;
  using StorePairs = SM100_TMEM_STORE_16dp128b8x;
  expect_cells<Load>(Copy_Traits<Load>::DstLayout{}, model::cell_of_16x256b);
  expect_cells<Store>(Copy_Traits<Store>::SrcLayout{}, model::cell_of_16x256b);
  expect_cells<StorePairs>(Copy_Traits<StorePairs>::SrcLayout{}, model::cell_of_16x128b);
}

template <int Rows>
using ValueProduct =
    MMA_Traits<SM100_MMA_F16BF16_TS<half_t, half_t, float, Rows, 64, Major::K, Major::MN>>;

template <int Index>
void expect_tensor_memory() {
  constexpr kernel::Shape kShape = kernel::kShapes[Index];
  constexpr int kRows = kShape.rows;
  using Product = ValueProduct<kRows>;
  using Steps = Int<kRows / kernel::kProductDepth>;
  const auto sum = Product::FrgTypeC::make(Shape<Shape<Int<kRows>, _64>, _1, _1>{}).layout();
  const auto left = Product::FrgTypeA::make(Shape<Shape<Int<kRows>, _16>, _1, Steps>{}).layout();
  // CuTe counts a left operand's address in its 16-bit elements.
  const auto left_cell = [&](int row, int key) {
    return Cell::at(left(make_coord(row, key % 16), 0, key / 16) / 2);
  };
  for (int row = 0; row < kRows; ++row) {
    for (int n = 0; n < 64; ++n) {
      ASSERT_EQ(model::cell_of_sum(kRows, row, n), Cell::at(sum(make_coord(row, n), 0, 0)));
    }
    for (int key = 0; key < kRows; ++key) {
      ASSERT_EQ(model::cell_of_left(kRows, row, key), left_cell(row, key));
      ASSERT_EQ(left(make_coord(row, key % 16), 0, key / 16) % 2, key % 2);
    }
  }
  for (int key = 0; key < kRows; key += kernel::kProductDepth) {
    EXPECT_EQ(Cell::at(kShape.probs(0, key, 0)), left_cell(0, key));
  }
  for (int scorer = 0; scorer < kShape.scorers(); ++scorer) {
    const Cell first = Cell::at(sum(make_coord(kShape.first_row(scorer), 0), 0, 0));
    EXPECT_EQ(kShape.first_lane(scorer), first.lane);
    EXPECT_EQ(first.lane / 32, scorer % 4);
  }
}

TEST(CuteLayouts, ProductsInTensorMemory) {
  expect_tensor_memory<kernel::kTwoSlabs>();
  expect_tensor_memory<kernel::kOneSlab>();
  expect_tensor_memory<kernel::kWide>();
}

TEST(CuteLayouts, TheWideOutputIsTwoInterleavedSums) {
  constexpr kernel::Shape kShape = kernel::kShapes[kernel::kWide];
  const auto sums = UMMA::tmem_frg_1sm<float>::make(Shape<Shape<_64, _256>, _1, _2>{}).layout();
  for (int channel = 0; channel < kShape.dv; ++channel) {
    ASSERT_EQ(kShape.output(0, channel) - kShape.output(0, 0),
              sums(make_coord(0, channel % 256), 0, channel / 256));
  }
}

}  // namespace
