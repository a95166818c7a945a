// The types of foveal.js.

// These merge with WebGPU's own types, and stand in for them in a project that has none.
declare global {
  interface GPUBuffer {
    destroy(): undefined;
  }
  interface GPUDevice {
    destroy(): undefined;
  }
}

export type FloatDtype = "f32" | "f16" | "bf16";
export type CacheDtype = "fp8" | "q8_0" | "q4_0" | "nvfp4" | "fp8_bf16";
export type Dtype = FloatDtype | CacheDtype | "int32" | "bool" | "e8m0";

/** A view of a buffer with the usages STORAGE, COPY_SRC and COPY_DST. */
export interface DeviceArray {
  buffer: GPUBuffer;
  shape: readonly number[];
  /** "f32" by default. */
  dtype?: Dtype;
  /** In elements, or in bytes in the cache formats. Row-major by default. */
  strides?: readonly number[];
  /** In bytes. */
  offset?: number;
  /** Of a quantized result, and of the quantized arrays in `extra`. */
  scales?: DeviceArray;
  global_scale?: DeviceArray;
}

type Optional<T> = T | null | undefined;

export interface Options {
  scale?: number;
  causal?: boolean;
  q_start?: number | DeviceArray;
  window?: number | readonly [before: Optional<number>, after: Optional<number>];
  key_ranges?: DeviceArray;
  mask?: DeviceArray;
  bias?: DeviceArray;
  alibi?: DeviceArray;
  softcap?: number;
  sinks?: DeviceArray;
  kv_lengths?: DeviceArray;
  q_offsets?: DeviceArray;
  kv_offsets?: DeviceArray;
  page_table?: DeviceArray;
  max_q?: number;
  indices?: DeviceArray;
  q_scales?: DeviceArray;
  k_scales?: DeviceArray;
  v_scales?: DeviceArray;
  k_global_scale?: DeviceArray;
  v_global_scale?: DeviceArray;
  extra?: readonly [k: DeviceArray, v: DeviceArray, indices: DeviceArray];
  qkv_bias?: readonly [Optional<DeviceArray>, Optional<DeviceArray>, Optional<DeviceArray>];
  out_rotary?: readonly [cos: DeviceArray, sin: DeviceArray];
  out_format?: "fp8" | "nvfp4";
  out_global_scale?: DeviceArray;
  batch_invariant?: boolean;
  route?: string;
  return_lse?: boolean;
  /** Arrays to write into. */
  out?: DeviceArray;
  out_scales?: DeviceArray;
  lse?: DeviceArray;
}

export interface Explanation {
  route: string;
  /** By route: why it declined or lost. */
  reasons: Record<string, string>;
}

export interface Checkup {
  cases: number;
  /** The largest share of the tolerance that a case's mean error took. */
  error: number;
  failures: string[];
}

/** A typed array, by the dtype. */
export type Elements = ArrayBufferView & ArrayLike<number> & Iterable<number>;

export class Foveal {
  private constructor();

  /** Works on your `GPUDevice`, or on one of its own with the adapter's features and limits. */
  static create(options?: { device?: GPUDevice; allowSoftware?: boolean }): Promise<Foveal>;

  readonly device: GPUDevice;
  readonly name: string;
  readonly isSoftware: boolean;
  /** The subgroup matrices that the kernels may use, as in "16x16x16 f16". */
  readonly matrices: readonly string[];
  /** The routes that this device can run. */
  readonly routes: readonly string[];

  /** Queues the call. q, k and v are `[batch, tokens, heads, head size]`. */
  attention(
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    options: Options & { return_lse: true },
  ): [out: DeviceArray, lse: DeviceArray];
  attention(
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    options?: Options & { return_lse?: false },
  ): DeviceArray;
  attention(
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    options?: Options,
  ): DeviceArray | [out: DeviceArray, lse: DeviceArray];

  explain(q: DeviceArray, k: DeviceArray, v: DeviceArray, options?: Options): Explanation;

  /** Copies into a new buffer. A Float32Array, Float16Array or Int32Array needs no dtype. */
  upload(data: ArrayBufferView, shape: readonly number[], dtype?: Dtype): DeviceArray;
  /** A row-major array's elements, once they are computed. */
  download(array: DeviceArray): Promise<Elements>;

  /** Waits for the queued work, and throws what went wrong in it. */
  finish(): Promise<void>;
  check(): Promise<void>;
  /** Judges a route on the first `count` cases of the conformance suite that it accepts. */
  check(route: string, count: number): Promise<Checkup>;
}
