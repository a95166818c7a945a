// Exact, fused attention on a browser's GPU. docs/guide/browser.md describes it.

import { Driver, MATRICES, wholeWords } from "./driver.js";
import createCore from "./foveal_core.js";

const LIMITS = [
  "maxBufferSize",
  "maxStorageBufferBindingSize",
  "maxComputeWorkgroupStorageSize",
  "maxComputeInvocationsPerWorkgroup",
  "maxComputeWorkgroupSizeX",
];
const FEATURES = ["subgroups", "shader-f16", MATRICES];
const ARRAY_TYPES = {
  f32: Float32Array,
  f16: globalThis.Float16Array ?? Uint16Array,
  bf16: Uint16Array,
  int32: Int32Array,
  fp8: Uint8Array,
};
const DTYPES = { Float32Array: "f32", Float16Array: "f16", Int32Array: "int32" };
/** Enough cases for a route that accepts few of them. */
const MOST_CASES = 2000;

async function requestDevice() {
  if (!globalThis.navigator?.gpu) {
    throw new Error("there is no WebGPU here: it needs a recent browser, and https or localhost");
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Error("this browser offers no WebGPU adapter");
  return adapter.requestDevice({
    requiredFeatures: FEATURES.filter((name) => adapter.features.has(name)),
    requiredLimits: Object.fromEntries(LIMITS.map((name) => [name, adapter.limits[name]])),
  });
}

export class Foveal {
  #core;
  #driver;

  /** Works on your `GPUDevice`, or on one of its own with the adapter's limits. */
  static async create({ device, allowSoftware = false } = {}) {
    const driver = new Driver(device ?? (await requestDevice()));
    if (driver.isSoftware && !allowSoftware) {
      throw new Error(`${driver.name} runs on the CPU, expected a GPU or allowSoftware: true`);
    }
    await driver.findMatrices();
    return new Foveal(await createCore({ driver }), driver);
  }

  constructor(core, driver) {
    this.#core = core;
    this.#driver = driver;
    this.device = driver.device;
    this.name = driver.name;
    this.isSoftware = driver.isSoftware;
    /** The subgroup matrices that the kernels may use, as in "16x16x16 f16". */
    this.matrices = core.matrices();
    /** The routes that this device can run. */
    this.routes = core.routes();
  }

  /** Queues the call, and returns `out`, or `[out, lse]` with `return_lse`. */
  attention(q, k, v, options) {
    return this.#enter(() => this.#core.attention(q, k, v, options ?? {}));
  }

  /** `{route, reasons}`: the chosen route, and why each other one declined or lost. */
  explain(q, k, v, options) {
    return this.#enter(() => this.#core.explain(q, k, v, options ?? {}));
  }

  /** Copies a typed array into a new buffer. */
  upload(data, shape, dtype = DTYPES[data?.[Symbol.toStringTag]]) {
    if (!ArrayBuffer.isView(data) || !dtype) {
      throw new TypeError("expected a Float32Array, Float16Array or Int32Array, or a dtype");
    }
    const words = new Uint8Array(wholeWords(data.byteLength));
    words.set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    return this.#driver.watch(() => {
      const buffer = this.#driver.createBuffer(words.length);
      this.#driver.write({ buffer, offset: 0 }, words);
      return { buffer, shape, dtype };
    });
  }

  /** A row-major array's elements, once they are computed. */
  async download({ buffer, shape, dtype = "f32", strides, offset = 0 }) {
    const Type = ARRAY_TYPES[dtype];
    if (!Type || strides) {
      throw new TypeError("expected an array of f32, f16, bf16, fp8 or int32 without strides");
    }
    const count = shape.reduce((product, size) => product * size, 1);
    const lead = offset % 4;
    const size = wholeWords(lead + count * Type.BYTES_PER_ELEMENT);
    const bytes = await this.#driver.read({ buffer, offset: offset - lead, size });
    this.#raiseFault();
    return new Type(bytes.buffer, lead, count);
  }

  /** Waits for the queued work, and throws what went wrong in it. */
  async finish() {
    await this.#driver.finish();
    this.#raiseFault();
  }

  /**
   * Without arguments it is `finish`, under the name that the other languages have for it.
   *
   * Otherwise it judges a route against float64 on the first `count` cases of the conformance suite
   * that it accepts. `error` is the largest share of the tolerance that a case's mean error took.
   */
  async check(route, count) {
    if (route === undefined) return this.finish();
    const checkup = { cases: 0, error: 0, failures: [] };
    for (let number = 0; number < MOST_CASES && checkup.cases < count; number++) {
      const trial = new this.#core.Trial(number);
      try {
        if (!this.#guardStack(() => trial.suits(route))) continue;
        const outputs = this.#enter(() => trial.start(route));
        const contents = await Promise.all(outputs.map((output) => this.#driver.read(output)));
        const { failure, error } = trial.judge(contents);
        checkup.cases++;
        checkup.error = Math.max(checkup.error, error);
        if (failure) checkup.failures.push(trial.description() + failure);
      } finally {
        trial.delete();
      }
    }
    return checkup;
  }

  /** Throws what the device has found wrong in an index array. */
  #raiseFault() {
    this.#guardStack(() => this.#core.check());
  }

  #enter(call) {
    return this.#driver.watch(() => this.#guardStack(call));
  }

  /** An error that leaves WebAssembly would keep its part of the stack for ever. */
  #guardStack(call) {
    const top = this.#core.stackSave();
    try {
      return call();
    } finally {
      this.#core.stackRestore(top);
    }
  }
}
