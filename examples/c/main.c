/* One decoding step over a cache with three of its four slots in use. The scores are equal, so the
 * query gets the mean of those three values. */
#include <foveal/foveal.h>
#include <stdio.h>

int main(void) {
  const float query[] = {1, 1};
  const float keys[] = {1, 1, 1, 1, 1, 1, 0, 0};
  const float values[] = {1, 10, 3, 30, 5, 50, 999, 999};
  const int32_t length = 3;
  float result[2];

  /* Batch, tokens, heads, channels. */
  const int64_t token_shape[] = {1, 1, 1, 2};
  const int64_t cache_shape[] = {1, 4, 1, 2};
  const foveal_tensor q = foveal_contiguous(query, FOVEAL_F32, 4, token_shape);
  const foveal_tensor k = foveal_contiguous(keys, FOVEAL_F32, 4, cache_shape);
  const foveal_tensor v = foveal_contiguous(values, FOVEAL_F32, 4, cache_shape);
  const foveal_tensor out = foveal_contiguous(result, FOVEAL_F32, 4, token_shape);
  const foveal_tensor lengths = foveal_contiguous(&length, FOVEAL_I32, 1, (int64_t[]){1});

  const foveal_call call = {
      .struct_size = sizeof call, .q = &q, .k = &k, .v = &v, .out = &out, .kv_lengths = &lengths};
  if (foveal_attention(&call, NULL) != FOVEAL_OK) {
    fprintf(stderr, "%s\n", foveal_last_error());
    return 1;
  }
  printf("out: %g %g\n", result[0], result[1]);
  return 0;
}
