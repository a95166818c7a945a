// A user's program, which has the package by its name.
import { Foveal } from "foveal";

export async function attend() {
  const foveal = await Foveal.create({ allowSoftware: true });
  const q = foveal.upload(new Float32Array(2 * 8).fill(0), [1, 2, 1, 8]);
  const kv = foveal.upload(Float32Array.from({ length: 16 }, (_, n) => n), [1, 2, 1, 8]);
  const [out, lse] = foveal.attention(q, kv, kv, { causal: true, return_lse: true });
  return [[...(await foveal.download(out))], [...(await foveal.download(lse))]];
}

export function misuse(foveal: Foveal) {
  const x = foveal.upload(new Float32Array(8), [1, 1, 1, 8]);
  // @ts-expect-error: there is no such option.
  foveal.attention(x, x, x, { casual: true });
  // @ts-expect-error: there is no such dtype.
  foveal.upload(new Uint8Array(8), [1], "f64");
  // @ts-expect-error: without return_lse there is one result.
  const [out, lse] = foveal.attention(x, x, x);
}
