// The decomposed route's kernels for AMD GPUs. decomposed.cpp launches them by these names.
#include "hip/wave.hpp"

#ifdef __HIP__
// clang's <new>, which the core's headers reach, names these. Nothing calls them.
extern "C" __device__ void* malloc(size_t);
extern "C" __device__ void free(void*);
#endif

#include "decomposed/cta.hpp"
#include "decomposed/jobs.hpp"

namespace foveal::hip {

struct Threads {
  FOVEAL_INLINE static float exchange(float x, int distance) { return shuffle_xor(x, distance); }
  FOVEAL_INLINE static void sync() { barrier(); }
};

FOVEAL_INLINE decomposed::Cta<Threads> own_cta() {
  return {
      {}, group_index(), thread_index(), thread_count(), reinterpret_cast<float*>(shared_memory())};
}

}  // namespace foveal::hip

#define FOVEAL_JOB_KERNEL(name, Job) \
  FOVEAL_HIP_KERNEL(name, foveal::decomposed::Job, job) { job.run(foveal::hip::own_cta()); }

FOVEAL_JOB_KERNEL(decomposed_pack, Pack)
FOVEAL_JOB_KERNEL(decomposed_softmax, Softmax<false>)
FOVEAL_JOB_KERNEL(decomposed_general_softmax, Softmax<true>)
FOVEAL_JOB_KERNEL(decomposed_finish, Finish)
FOVEAL_JOB_KERNEL(decomposed_poison, Poison)
FOVEAL_JOB_KERNEL(decomposed_digest, Digest)
