// The WebGPU calls behind the C++ back end, and the waiting that only JavaScript can do.

const ERROR_KINDS = ["validation", "out-of-memory", "internal"];

/** Chrome has its subgroup matrices under this name while they are experimental. */
export const MATRICES = "chromium-experimental-subgroup-matrix";
/** Their WGSL changes from one version of Chrome to another. This is the form of the kernels. */
const MATRIX_PROBE = `enable chromium_experimental_subgroup_matrix;
var<workgroup> room: array<vec4u, 64>;
fn copy() {
  let sum = subgroupMatrixLoad<subgroup_matrix_result<f32, 8, 8>, row_major>(&room, 0, 3);
  subgroupMatrixStore<row_major>(&room, 32, sum, 3);
}`;

export class Driver {
  hasMatrices = false;
  usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
  #lost = null;
  #error = null;
  #errorsNoted = Promise.resolve();
  #reportsToCome = new Set();
  #firstReport = 0;
  #groupLayout;
  #layout;
  #parameters;
  #parameterBytes;

  constructor(device) {
    const { vendor, architecture, description, isFallbackAdapter } = device.adapterInfo;
    this.device = device;
    this.name = description || `${vendor} ${architecture}`.trim() || "unnamed GPU";
    this.isSoftware = isFallbackAdapter === true;
    device.lost.then((info) => {
      this.#lost = new Error(`the WebGPU device is lost: ${info.message || info.reason}`);
    });
  }

  /** Sets `hasMatrices`, before the core reads it. */
  async findMatrices() {
    if (!this.device.features.has(MATRICES)) return;
    this.device.pushErrorScope("validation");
    this.device.createShaderModule({ code: MATRIX_PROBE });
    this.hasMatrices = !(await this.device.popErrorScope());
  }

  /** Returns `work()`. WebGPU tells of its errors later, so `finish` throws them. */
  watch(work) {
    if (this.#lost) throw this.#lost;
    for (const kind of ERROR_KINDS) this.device.pushErrorScope(kind);
    try {
      return work();
    } finally {
      // A failed allocation explains the validation errors that follow it, so it comes first.
      const scopes = Promise.all(ERROR_KINDS.map(() => this.device.popErrorScope()));
      const noted = scopes.catch((error) => [error]);
      this.#errorsNoted = this.#errorsNoted.then(async () => {
        const found = (await noted).find(Boolean);
        this.#error ??= found;
      });
    }
  }

  async finish() {
    const done = this.device.queue.onSubmittedWorkDone();
    await Promise.allSettled([done, this.#errorsNoted, ...this.#reportsToCome]);
    const error = this.#error;
    this.#error = null;
    if (this.#lost) throw this.#lost;
    if (error) throw new Error(`WebGPU failed: ${error.message}`);
  }

  /** The bytes of whole words of a buffer, after the work before them. */
  async read(from) {
    const buffer = this.watch(() => {
      const readable = this.#createReadable(from.size);
      this.#run((encoder) => copy(encoder, [from, { buffer: readable, offset: 0 }]));
      return readable;
    });
    try {
      // The cause of a failed mapping says more than that failure.
      await buffer.mapAsync(GPUMapMode.READ).finally(() => this.finish());
      return new Uint8Array(buffer.getMappedRange().slice(0));
    } finally {
      buffer.destroy();
    }
  }

  /** Every kernel has a uniform buffer of parameters, then the same storage buffers. */
  layOut(bindings, firstWritten, mostDispatches, parameterBytes) {
    const storage = (_, n) => (n < firstWritten ? "read-only-storage" : "storage");
    const entries = ["uniform", ...Array.from({ length: bindings }, storage)].map(
      (type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }),
    );
    this.#groupLayout = this.device.createBindGroupLayout({ entries });
    this.#layout = this.device.createPipelineLayout({ bindGroupLayouts: [this.#groupLayout] });
    this.#parameterBytes = parameterBytes;
    this.#parameters = this.device.createBuffer({
      size: mostDispatches * parameterBytes,
      usage: GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST,
    });
  }

  createBuffer(bytes) {
    return this.device.createBuffer({ size: wholeWords(Math.max(bytes, 1)), usage: this.usage });
  }

  write({ buffer, offset }, bytes) {
    this.device.queue.writeBuffer(buffer, offset, bytes);
  }

  compile(label, code) {
    const module = this.device.createShaderModule({ label, code });
    return this.device.createComputePipeline({ label, layout: this.#layout, compute: { module } });
  }

  submit(dispatches) {
    const { report } = dispatches.at(-1);
    const readable = report && this.#createReadable(report.size);
    this.#run((encoder) => {
      const size = this.#parameterBytes;
      dispatches.forEach(({ pipeline, parameters, bindings, grid, before, after }, n) => {
        const uniform = { buffer: this.#parameters, offset: n * size, size };
        const entries = [uniform, ...bindings].map((resource, binding) => ({ binding, resource }));
        this.write(uniform, parameters);
        for (const ends of before) copy(encoder, ends);
        const pass = encoder.beginComputePass();
        pass.setPipeline(pipeline);
        pass.setBindGroup(0, this.device.createBindGroup({ layout: this.#groupLayout, entries }));
        pass.dispatchWorkgroups(...grid);
        pass.end();
        for (const ends of after) copy(encoder, ends);
      });
      if (!report) return;
      copy(encoder, [report, { buffer: readable, offset: 0 }]);
      encoder.clearBuffer(report.buffer, report.offset, report.size);
    });
    if (report) this.#receive(readable);
  }

  /** The earliest word other than zero that has been reported since the last call, or zero. */
  takeReports() {
    const first = this.#firstReport;
    this.#firstReport = 0;
    return { first, moreToCome: this.#reportsToCome.size > 0 };
  }

  #receive(buffer) {
    const note = () => {
      this.#firstReport ||= new Uint32Array(buffer.getMappedRange())[0];
    };
    // A mapping fails only after an error or with the device, and `finish` throws both.
    const arrival = buffer
      .mapAsync(GPUMapMode.READ)
      .then(note, () => {})
      .finally(() => {
        buffer.destroy();
        this.#reportsToCome.delete(arrival);
      });
    this.#reportsToCome.add(arrival);
  }

  #createReadable(size) {
    const usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
    return this.device.createBuffer({ size, usage });
  }

  #run(record) {
    const encoder = this.device.createCommandEncoder();
    record(encoder);
    this.device.queue.submit([encoder.finish()]);
  }
}

export function wholeWords(bytes) {
  return Math.ceil(bytes / 4) * 4;
}

function copy(encoder, [from, to]) {
  encoder.copyBufferToBuffer(from.buffer, from.offset, to.buffer, to.offset, from.size);
}
