// Checks each route, then times a few workloads. `?cases=N` sets the cases for each route.

import { Foveal } from "./foveal.js";

const USUAL_CASES = 4;
const LEAST_MILLISECONDS = 200;
const HEADS = { h: 32, hkv: 8, d: 64 };
const PROMPT = { name: "Prompt", b: 1, sq: 2048, sk: 2048, ...HEADS, causal: true, needsGpu: true };
const WORKLOADS = [
  { name: "Short sequences", b: 64, sq: 32, sk: 32, h: 8, hkv: 8, d: 32 },
  { name: "Decoding", b: 1, sq: 1, sk: 2048, ...HEADS },
  { name: "Encoder", b: 1, sq: 512, sk: 512, h: 12, hkv: 12, d: 64, needsGpu: true },
  PROMPT,
  { ...PROMPT, dtype: "f16" },
];

const element = (id) => document.getElementById(id);

function report(text, failed = false) {
  element("status").textContent = text;
  element("status").classList.toggle("failed", failed);
}

function addRow(table, cells, failed = false) {
  const row = element(table).insertRow();
  row.classList.toggle("failed", failed);
  for (const text of cells) row.insertCell().textContent = text;
}

function casesWanted() {
  const given = new URLSearchParams(location.search).get("cases") ?? USUAL_CASES;
  const count = Number(given);
  if (Number.isInteger(count) && count > 0) return count;
  throw new RangeError(`cases is '${given}', expected a whole number from 1`);
}

/** Returns whether the route passed. One that the browser cannot compile fails alone. */
async function checkRoute(foveal, route, count) {
  const { cases, error, failures } = await foveal.check(route, count).catch(async (thrown) => {
    // A lost device ends the run.
    await foveal.finish();
    return { cases: 0, error: 0, failures: [thrown.message] };
  });
  const passed = cases > 0 && failures.length === 0;
  const result = passed ? "passed" : ["failed", ...failures].join("\n");
  addRow("checks", [route, cases, cases > 0 ? error.toFixed(2) : "", result], !passed);
  return passed;
}

/** f16 is drawn as bits, since not every browser has `Float16Array`: from 1/8 to 2, of any sign. */
function randomArray(foveal, shape, dtype) {
  const size = shape.reduce((product, length) => product * length);
  const randomF16 = () => 0x3000 + ((Math.random() * 0x10000) & 0x8fff);
  const data =
    dtype === "f16"
      ? new Uint16Array(size).map(randomF16)
      : new Float32Array(size).map(() => 2 * Math.random() - 1);
  return foveal.upload(data, shape, dtype);
}

/** Doubles the calls until they take long enough for a browser's coarse clock. */
async function millisecondsOf(foveal, call) {
  for (let calls = 1; ; calls *= 2) {
    await foveal.finish();
    const start = performance.now();
    for (let i = 0; i < calls; i++) call();
    await foveal.finish();
    const elapsed = performance.now() - start;
    if (elapsed >= LEAST_MILLISECONDS) return elapsed / calls;
  }
}

async function timeWorkload(foveal, { name, b, sq, sk, h, hkv, d, causal = false, dtype = "f32" }) {
  const q = randomArray(foveal, [b, sq, h, d], dtype);
  const [k, v] = [0, 1].map(() => randomArray(foveal, [b, sk, hkv, d], dtype));
  const out = foveal.attention(q, k, v, { causal });
  const ms = await millisecondsOf(foveal, () => foveal.attention(q, k, v, { causal, out }));
  const scores = b * h * (causal ? (sq * (sq + 1)) / 2 : sq * sk);
  const bytes = [q, k, v, out].reduce((sum, array) => sum + array.buffer.size, 0);
  const figures = [ms, (4 * d * scores) / ms / 1e6, bytes / ms / 1e6];
  addRow("times", [
    `${name} in ${dtype}\n${b} × ${sq} × ${sk}, ${h} heads of ${d}`,
    foveal.explain(q, k, v, { causal }).route,
    ...figures.map((x) => x.toLocaleString("en", { maximumSignificantDigits: 3 })),
  ]);
  for (const array of [q, k, v, out]) array.buffer.destroy();
}

async function run(foveal) {
  const count = casesWanted();
  for (const table of ["checks", "times"]) element(table).replaceChildren();
  let failed = 0;
  for (const route of foveal.routes) {
    report(`Checking ${route}…`);
    if (!(await checkRoute(foveal, route, count))) failed++;
  }
  if (failed > 0) throw new Error(`${failed} of ${foveal.routes.length} routes failed`);
  for (const workload of WORKLOADS.filter(({ needsGpu }) => !(needsGpu && foveal.isSoftware))) {
    report(`Timing: ${workload.name}…`);
    await timeWorkload(foveal, workload);
  }
  report(`All ${foveal.routes.length} routes passed.`);
}

const reportError = (error) => report(`Error: ${error.message}`, true);

try {
  const foveal = await Foveal.create({ allowSoftware: true });
  element("device").textContent = foveal.name + (foveal.isSoftware ? " (software, no GPU)" : "");
  element("matrices").textContent = foveal.matrices.join(", ") || "none in this browser";
  element("run").onclick = async () => {
    element("run").disabled = true;
    await run(foveal).catch(reportError);
    element("run").disabled = false;
  };
  element("run").disabled = false;
  report("Ready. The first run compiles the kernels, which may take a minute.");
} catch (error) {
  reportError(error);
}
