/* The C ABI. docs/guide/cpp.md describes it, and docs/guide/attention.md defines the fields.
 *
 * A struct that starts with `struct_size` may gain fields at its end. Zero it, set `struct_size` to
 * its `sizeof` and then the fields that you need: zero or null is always the default. The other
 * structs and the values of the constants never change. */
#ifndef FOVEAL_H
#define FOVEAL_H

#include <stddef.h>
#include <stdint.h>

#include "foveal/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t foveal_status;
enum {
  FOVEAL_OK = 0,
  FOVEAL_INVALID_VALUE = 1, /* A wrong rank, shape, device, option or index. */
  FOVEAL_INVALID_TYPE = 2,  /* A wrong dtype. */
  FOVEAL_UNSUPPORTED = 3,   /* A valid call that this build or device does not serve. */
  FOVEAL_OUT_OF_MEMORY = 4,
  FOVEAL_DEVICE_ERROR = 5,
  FOVEAL_INTERNAL_ERROR = 6
};

/* Why this thread's last failed call failed. Never null, and valid until its next failure. */
FOVEAL_API const char* foveal_last_error(void);

typedef int32_t foveal_dtype;
enum {
  FOVEAL_F32 = 0,
  FOVEAL_F16 = 1,
  FOVEAL_BF16 = 2,
  FOVEAL_I32 = 3,
  FOVEAL_BOOL = 4, /* One byte; nonzero is true. */
  FOVEAL_F64 = 5,  /* Only for the results of foveal_reference. */
  FOVEAL_FP8 = 6,  /* e4m3, with f32 scales in a second tensor. */
  FOVEAL_Q8_0 = 7,
  FOVEAL_Q4_0 = 8,
  FOVEAL_NVFP4 = 9,     /* e2m1, with an fp8 scale for each 16 channels in a second tensor. */
  FOVEAL_FP8_BF16 = 10, /* e4m3 with e8m0 scales in a second tensor, then 64 channels of bf16. */
  FOVEAL_E8M0 = 11,
  FOVEAL_FP8_DS_MLA = 12, /* 576 channels in 656 bytes: 512 e4m3, four f32 scales and 64 bf16. */
  FOVEAL_I64 = 13         /* Only for slots, positions, sources and destinations. */
};

typedef int32_t foveal_device_kind;
enum { FOVEAL_CPU = 0, FOVEAL_CUDA = 1, FOVEAL_HIP = 2, FOVEAL_WEBGPU = 3, FOVEAL_METAL = 4 };

enum { FOVEAL_MAX_RANK = 4 };

/* A view of the caller's memory. Strides count elements and may be zero or negative. In q8_0, q4_0,
 * nvfp4, fp8_bf16 and fp8_ds_mla the shape counts channels, the strides count bytes and the last
 * stride is 1.
 */
typedef struct foveal_tensor {
  void* data;
  foveal_dtype dtype;
  foveal_device_kind device_kind;
  int32_t device_index;
  int32_t rank;
  int64_t shape[FOVEAL_MAX_RANK];
  int64_t strides[FOVEAL_MAX_RANK];
} foveal_tensor;

/* A row-major view on the host. With a bad rank or a null shape, calls refuse the result. */
FOVEAL_API foveal_tensor foveal_contiguous(const void* data, foveal_dtype dtype, int32_t rank,
                                           const int64_t* shape);

/* The scales of nvfp4 or fp8_bf16 `data`, or of an fp8 output, row-major and with null data. With
 * nonzero `swizzled` they are nvfp4's in the order that GEMM libraries take. */
FOVEAL_API foveal_status foveal_scales_layout(const foveal_tensor* data, int32_t swizzled,
                                              foveal_tensor* layout);

/* Lets the layers of one model step share their schedule. Use it from one thread at a time. */
typedef struct foveal_step foveal_step;

/* The memory that one kind of call takes with `batch` sequences. */
FOVEAL_API foveal_status foveal_step_bytes(int64_t batch, size_t* bytes);
/* The further memory that one kind of call takes for a mask that the step holds. */
FOVEAL_API foveal_status foveal_step_mask_bytes(const foveal_tensor* mask, size_t* bytes);
/* `memory` is on the calls' device. The caller keeps it until their work is done. */
FOVEAL_API foveal_status foveal_step_create(void* memory, size_t bytes, foveal_step** step);
/* Says that a dense mask or bias stays as it is until the reset, or until it is held again. */
FOVEAL_API foveal_status foveal_step_hold(foveal_step* step, const foveal_tensor* mask);
/* A hint that the lengths have changed. Without it calls may be slower, and are still right. */
FOVEAL_API foveal_status foveal_step_reset(foveal_step* step);
/* Null is fine. */
FOVEAL_API void foveal_step_destroy(foveal_step* step);

/* Where a call runs, and where its scratch memory comes from. A null context is all defaults. */
typedef struct foveal_context {
  size_t struct_size;
  /* The cudaStream_t, hipStream_t or foveal_metal_stream* to queue on. */
  void* stream;
  /* Scratch memory on the call's device, as large as foveal_workspace_bytes says. */
  void* workspace;
  size_t workspace_bytes;
  /* Passed to the two callbacks. */
  void* user;
  /* Asked at most once per call when there is no workspace, and returns null if it has no memory.
   * The caller owns the memory, and keeps it until the call's work on `stream` is done. */
  void* (*allocate)(void* user, size_t bytes);
  /* Replaces the built-in threads. Calls work(job, 0) to work(job, workers - 1) once each, in any
   * order or at once, and returns when all are done. */
  void (*run_workers)(void* user, int32_t workers, void (*work)(void* job, int32_t worker),
                      void* job);
  /* How many workers `run_workers` can run at once. */
  size_t threads;
  foveal_step* step;
} foveal_context;

/* A query at position p sees the keys from p - before to p + after. */
typedef struct foveal_window {
  int64_t before;
  int64_t after;
} foveal_window;

/* More keys under the same softmax. A query sees those that it lists. */
typedef struct foveal_segment {
  size_t struct_size;
  const foveal_tensor* k;
  const foveal_tensor* v;
  const foveal_tensor* indices;
  const foveal_tensor* k_scales;
  const foveal_tensor* v_scales;
  const foveal_tensor* k_global_scale;
  const foveal_tensor* v_global_scale;
} foveal_segment;

/* A boolean mask of `queries` by `keys`, stored by blocks. docs/guide/masks.md describes it. */
typedef struct foveal_block_mask {
  size_t struct_size;
  int64_t queries;
  int64_t keys;
  int64_t block_queries;
  int64_t block_keys;
  const foveal_tensor* blocks;
  /* Null if no block is partial. */
  const foveal_tensor* bits;
} foveal_block_mask;

/* Whatever a field points to is read during the call only. */
typedef struct foveal_call {
  size_t struct_size;
  const foveal_tensor* q;
  const foveal_tensor* k;
  const foveal_tensor* v;
  const foveal_tensor* out;
  const foveal_tensor* lse;

  int32_t causal;
  int32_t batch_invariant;
  const double* scale;
  const double* softcap;
  /* One position for all sequences, or int32 [b]: at most one of the two. */
  const int64_t* q_start;
  const foveal_tensor* q_start_array;
  const foveal_window* window;
  const foveal_tensor* key_ranges;
  const foveal_tensor* mask;
  const foveal_tensor* bias;
  const foveal_tensor* alibi;
  const foveal_tensor* sinks;

  const foveal_tensor* kv_lengths;
  const foveal_tensor* q_offsets;
  const foveal_tensor* kv_offsets;
  const foveal_tensor* page_table;
  const int64_t* max_q;
  const foveal_tensor* indices;
  const foveal_tensor* k_scales;
  const foveal_tensor* v_scales;

  const char* backend;
  const char* route;

  const foveal_tensor* q_scales;
  const foveal_tensor* k_global_scale;
  const foveal_tensor* v_global_scale;
  const foveal_segment* extra;
  const foveal_tensor* out_rotary_cos;
  const foveal_tensor* out_rotary_sin;
  /* FOVEAL_FP8 or FOVEAL_NVFP4. `out` then has that dtype, and `out_scales` receives its scales. */
  const foveal_dtype* out_format;
  const foveal_tensor* out_scales;
  const foveal_tensor* out_global_scale;

  /* The parts of qkv_bias, each [heads, width]. */
  const foveal_tensor* q_bias;
  const foveal_tensor* k_bias;
  const foveal_tensor* v_bias;

  const foveal_block_mask* block_mask;

  const double* dropout;
  /* 64 bits, or int32 [2] with the low half first: at most one of the two. */
  const int64_t* dropout_seed;
  const foveal_tensor* dropout_seed_array;

  const foveal_tensor* tree_mask;
} foveal_call;

/* Computes `out` and, if given, `lse`. On a GPU the work is queued, not awaited. */
FOVEAL_API foveal_status foveal_attention(const foveal_call* call, const foveal_context* context);

/* The same function in float64, for checking: host arrays in, f64 `out` and `lse`. */
FOVEAL_API foveal_status foveal_reference(const foveal_call* call);

/* The dtype, device and shape of a call's output, row-major and with null data. */
FOVEAL_API foveal_status foveal_result_layout(const foveal_call* call, foveal_tensor* layout);

FOVEAL_API foveal_status foveal_workspace_bytes(const foveal_call* call,
                                                const foveal_context* context, size_t* bytes);

/* The chosen route, empty if there is none, and a line for each route on why it declined or lost.
 * Either pointer may be null. The texts are valid until this thread's next foveal_explain. */
FOVEAL_API foveal_status foveal_explain(const foveal_call* call, const foveal_context* context,
                                        const char** route, const char** reasons);

/* A loss's gradients with respect to the arrays of a call. docs/guide/training.md defines them. */
typedef struct foveal_gradients {
  size_t struct_size;
  /* Read. That of `lse` may be null. */
  const foveal_tensor* out;
  const foveal_tensor* lse;
  /* Written. Those of `bias` and `sinks` are f32, and may be null. */
  const foveal_tensor* q;
  const foveal_tensor* k;
  const foveal_tensor* v;
  const foveal_tensor* bias;
  const foveal_tensor* sinks;
} foveal_gradients;

/* The backward pass of `call`, whose `out` and `lse` hold what foveal_attention wrote. */
FOVEAL_API foveal_status foveal_attention_backward(const foveal_call* call,
                                                   const foveal_gradients* gradients,
                                                   const foveal_context* context);

/* The same in float64, for checking: host arrays in, f64 gradients out. */
FOVEAL_API foveal_status foveal_reference_backward(const foveal_call* call,
                                                   const foveal_gradients* gradients);

FOVEAL_API foveal_status foveal_backward_workspace_bytes(const foveal_call* call,
                                                         const foveal_gradients* gradients,
                                                         const foveal_context* context,
                                                         size_t* bytes);

/* Joins `count` results over disjoint keys into the result over all of them. */
FOVEAL_API foveal_status foveal_merge(size_t count, const foveal_tensor* outs,
                                      const foveal_tensor* lses, const foveal_tensor* out,
                                      const foveal_tensor* lse, const foveal_context* context);

/* What foveal_quantize does with the scales of an fp8 result, or the global scale of an nvfp4 one:
 * writes them or reads them. */
typedef int32_t foveal_scaling;
enum { FOVEAL_SCALING_FIT = 0, FOVEAL_SCALING_KEEP = 1 };

/* In both, `scales` and `global_scale` belong to the quantized side and may be null. */
FOVEAL_API foveal_status foveal_quantize(const foveal_tensor* x, const foveal_tensor* out,
                                         const foveal_tensor* scales,
                                         const foveal_tensor* global_scale, foveal_scaling scaling,
                                         const foveal_context* context);
FOVEAL_API foveal_status foveal_dequantize(const foveal_tensor* x, const foveal_tensor* scales,
                                           const foveal_tensor* global_scale,
                                           const foveal_tensor* out, const foveal_context* context);

/* docs/guide/caches.md defines the fields. */
typedef struct foveal_append_call {
  size_t struct_size;
  const foveal_tensor* k_cache;
  const foveal_tensor* v_cache;
  const foveal_tensor* k;
  const foveal_tensor* v;
  const foveal_tensor* kv_lengths;
  const foveal_tensor* page_table;
  const foveal_tensor* q_offsets;
  const foveal_tensor* k_scales;
  const foveal_tensor* v_scales;
  const foveal_tensor* rotary_cos;
  const foveal_tensor* rotary_sin;
  /* Nonzero turns channel 2i with 2i + 1, zero turns channel i with i + r / 2. */
  intptr_t rotary_interleaved;
  const foveal_tensor* k_global_scale;
  const foveal_tensor* v_global_scale;
  /* Nonzero says that the scales which tokens share are calibrated, so that values beyond their
   * range may saturate or underflow. Otherwise they are refused, or on a device reported. */
  intptr_t may_saturate;
  const foveal_tensor* slots;
  const foveal_tensor* positions;
  const foveal_tensor* q;
  const foveal_tensor* q_out;
  const foveal_tensor* q_positions;
  const foveal_tensor* new_lengths;
} foveal_append_call;

/* Writes new keys and values after those in the cache, rotated and quantized on the way. */
FOVEAL_API foveal_status foveal_append(const foveal_append_call* call,
                                       const foveal_context* context);

/* docs/guide/caches.md defines the fields. */
typedef struct foveal_move_call {
  size_t struct_size;
  const foveal_tensor* k_cache;
  const foveal_tensor* v_cache;
  const foveal_tensor* sources;
  const foveal_tensor* destinations;
  const foveal_tensor* k_scales;
  const foveal_tensor* v_scales;
} foveal_move_call;

/* Copy pages, or single tokens, within a cache. Every source is read before any destination is
 * written. */
FOVEAL_API foveal_status foveal_copy_pages(const foveal_move_call* call,
                                           const foveal_context* context);
FOVEAL_API foveal_status foveal_move_tokens(const foveal_move_call* call,
                                            const foveal_context* context);

/* Writes `to`'s blocks from int32 lists of key blocks, [b, h, query blocks, n]. -1 is skipped.
 * `counts`, which may be null, says how many entries of each list are read. */
FOVEAL_API foveal_status foveal_list_blocks(const foveal_tensor* lists, const foveal_tensor* counts,
                                            const foveal_block_mask* to,
                                            const foveal_context* context);

/* From a dense boolean mask: writes `to`'s blocks and counts the partial ones, which waits for the
 * device. With room for those in `to`'s bits, foveal_pack_blocks then writes them. */
FOVEAL_API foveal_status foveal_sort_blocks(const foveal_tensor* mask, const foveal_block_mask* to,
                                            const foveal_context* context, int64_t* partial_blocks);
FOVEAL_API foveal_status foveal_pack_blocks(const foveal_tensor* mask, const foveal_block_mask* to,
                                            const foveal_context* context);

/* What foveal_tune found. Set `struct_size`, and it fills the rest. */
typedef struct foveal_tuning {
  size_t struct_size;
  /* The winner. The text is valid until this thread's next foveal_tune. */
  const char* route;
  int32_t tile;
  int32_t splits;
  /* The seconds of one call. */
  double untuned_seconds;
  double tuned_seconds;
  int32_t candidates_timed;
  /* Zero if the cache folder could not be written, so that only this process knows the winner. */
  int32_t saved;
} foveal_tuning;

/* Times every way to serve the call, and stores the winner for calls like it. It writes to none of
 * the call's arrays. No candidate is started after `time_limit` seconds, or 10 if that is zero.
 * `tuning` may be null. */
FOVEAL_API foveal_status foveal_tune(const foveal_call* call, const foveal_context* context,
                                     double time_limit, foveal_tuning* tuning);
/* Removes every stored winner, from this process and from the cache folder. */
FOVEAL_API foveal_status foveal_clear_tuning(void);

/* The settings of docs/guide/settings.md, written as in their variables: ("score_budget",
 * "512MiB"). A text that is given back is valid until this thread's next foveal_get_setting. */
FOVEAL_API foveal_status foveal_set_setting(const char* name, const char* text);
FOVEAL_API foveal_status foveal_get_setting(const char* name, const char** text);

/* Sets the size of the built-in pool. Zero restores the default. */
FOVEAL_API foveal_status foveal_set_num_threads(int32_t count);
FOVEAL_API foveal_status foveal_num_threads(int32_t* count);

/* Waits for the work on every GPU that Foveal has used, and fails if a kernel found a length,
 * offset, page or index out of range. Without this the device's next call fails. */
FOVEAL_API foveal_status foveal_check(void);

/* How many devices of that kind this build can use. */
FOVEAL_API foveal_status foveal_device_count(foveal_device_kind kind, int32_t* count);

FOVEAL_API const char* foveal_version(void);

#ifdef __cplusplus
}
#endif

#endif
