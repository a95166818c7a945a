"""The page as a visitor uses it, and the module as a page's author does."""

import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
SHAPES = {"q": (2, 5, 4, 16), "k": (2, 9, 2, 16), "v": (2, 9, 2, 16)}
ARRAYS = {n: np.random.default_rng(ord(n)).standard_normal(s, "f") for n, s in SHAPES.items()}


def finished_status(page):
    page.wait_for_function("!document.getElementById('status').textContent.endsWith('…')")
    return page.inner_text("#status")


def rows_of(page, table):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"#{table} tr").all()]


def test_the_page_checks_and_times(page):
    page.goto("?cases=1")
    page.get_by_role("button").click()
    status = finished_status(page)
    checks = rows_of(page, "checks")
    assert [(cases, result) for _, cases, _, result in checks] == [("1", "passed")] * len(checks)
    assert {"webgpu.decode", "webgpu.flash", "webgpu.scalar"} <= {row[0] for row in checks}
    assert status == f"All {len(checks)} routes passed."
    times = rows_of(page, "times")
    assert [row[1] for row in times] == ["webgpu.short", "webgpu.decode"]
    assert page.inner_text("#matrices") == "none in this browser"
    assert all(float(figure.replace(",", "")) > 0 for row in times for figure in row[2:])


def test_a_gpus_kernels_are_valid_and_wrong_results_show(page):
    # A GPU gets other kernels. The browser validates those, and runs empty ones in their place.
    page.add_init_script("""
        Object.defineProperty(GPUAdapterInfo.prototype, "isFallbackAdapter", { value: false });
        window.kernels = [];
        const create = GPUDevice.prototype.createShaderModule;
        GPUDevice.prototype.createShaderModule = function (kernel) {
            kernels.push(kernel.label);
            create.call(this, kernel);
            return create.call(this, { code: "@compute @workgroup_size(1) fn main() {}" });
        }""")
    page.goto("")
    page.get_by_role("button").click()
    assert re.fullmatch(r"Error: (\d+) of \1 routes failed", finished_status(page))
    for _, cases, _, result in rows_of(page, "checks"):
        assert (cases, "unwritten" in result) == ("4", True), result
    assert any("UNROLLS=1" in label for label in page.evaluate("kernels"))
    assert not rows_of(page, "times")


#: SwiftShader has no matrices, so this claims an H100's.
CLAIM_MATRICES = """
    const has = GPUSupportedFeatures.prototype.has;
    const claimed = ["shader-f16", "chromium-experimental-subgroup-matrix"];
    GPUSupportedFeatures.prototype.has = function (name) {
        return claimed.includes(name) || has.call(this, name);
    };
    const request = GPUAdapter.prototype.requestDevice;
    GPUAdapter.prototype.requestDevice = function (wanted) {
        window.features = wanted.requiredFeatures;
        return request.call(this, { ...wanted, requiredFeatures: ["subgroups"] });
    };
    const config = (resultComponentType, N) =>
        ({ componentType: "f16", resultComponentType, M: 16, N, K: 16 });
    Object.defineProperties(GPUAdapterInfo.prototype, {
        isFallbackAdapter: { value: false },
        subgroupMaxSize: { value: 32 },
        subgroupMatrixConfigs: { value: [config("f16", 32), config("f32", 16), config("f32", 8)] },
    });"""


def test_prompts_take_the_matrices_that_a_browser_offers(page):
    page.add_init_script(
        CLAIM_MATRICES
        + """
        window.kernels = "";
        const create = GPUDevice.prototype.createShaderModule;
        GPUDevice.prototype.createShaderModule = function ({ code }) {
            kernels += code;
            return create.call(this, { code: "@compute @workgroup_size(1) fn main() {}" });
        }"""
    )
    page.goto("")
    finished_status(page)
    assert page.inner_text("#matrices") == "16x16x16 f16"
    assert "chromium-experimental-subgroup-matrix" in page.evaluate("features")
    route = page.evaluate("""async () => {
        const foveal = await (await import("./foveal.js")).Foveal.create();
        const x = foveal.upload(new Uint16Array(256 * 64), [1, 256, 1, 64], "f16");
        await foveal.download(foveal.attention(x, x, x, { route: "webgpu.matrix" }));
        return foveal.explain(x, x, x).route;
    }""")
    assert route == "webgpu.matrix"
    assert "const MATRIX_N = 16;" in page.evaluate("kernels")


def test_matrices_that_the_compiler_refuses_are_left_out(page):
    page.add_init_script(CLAIM_MATRICES)
    page.goto("")
    assert finished_status(page).startswith("Ready")
    assert page.inner_text("#matrices") == "none in this browser"


def test_a_lost_device_ends_the_run(page):
    page.add_init_script("""
        GPUDevice.prototype.createShaderModule = function () {
            this.destroy();
            throw new Error("no kernel");
        }""")
    page.goto("")
    page.get_by_role("button").click()
    assert finished_status(page).startswith("Error: the WebGPU device is lost")
    assert not rows_of(page, "checks")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("delete Navigator.prototype.gpu", "Error: there is no WebGPU here"),
        ("GPU.prototype.requestAdapter = async () => null", "Error: this browser offers no WebGPU"),
    ],
)
def test_the_page_says_what_is_missing(page, script, message):
    page.add_init_script(script)
    page.goto("")
    assert finished_status(page).startswith(message)
    assert page.get_by_role("button").is_disabled()


def test_a_bad_count_stays_text(page):
    page.goto("?cases=<b>x</b>")
    page.get_by_role("button").click()
    assert "cases is '<b>x</b>'" in finished_status(page)


@pytest.fixture(scope="module")
def run(context):
    """Runs the body of an async function that has `Foveal`, `foveal`, `q`, `k` and `v`."""
    with context.new_page() as page:
        page.goto("")
        page.evaluate(
            """async (arrays) => {
                window.Foveal = (await import("./foveal.js")).Foveal;
                window.foveal = await Foveal.create({ allowSoftware: true });
                for (const [name, [data, shape]] of Object.entries(arrays)) {
                    window[name] = foveal.upload(new Float32Array(data), shape);
                }
            }""",
            {name: [x.ravel().tolist(), x.shape] for name, x in ARRAYS.items()},
        )
        yield lambda body: page.evaluate(f"async () => {{ {body} }}")


def test_options_and_views_reach_the_kernels(run):
    out, lse = run("""
        const kv_lengths = foveal.upload(new Int32Array([8, 6]), [2]);
        const lastKeys = { ...k, shape: [2, 8, 2, 16], strides: [288, 32, 16, 1], offset: 128 };
        const results = foveal.attention(q, lastKeys, lastKeys, {
            kv_lengths, causal: true, window: 3, scale: 0.5, softcap: 4, return_lse: true,
            qkv_bias: [null, null, { buffer: v.buffer, shape: [2, 16] }], mask: undefined,
        });
        return Promise.all(results.map(async (x) => [...await foveal.download(x)]));""")
    keys = np.repeat(ARRAYS["k"][:, 1:], 2, axis=2).astype(float)
    scores = 4 * np.tanh(np.einsum("bihd,bjhd->bihj", ARRAYS["q"], keys) * 0.5 / 4)
    behind = np.array([3, 1])[:, None, None, None] + np.arange(5)[:, None, None] - np.arange(8)
    weights = np.exp(scores) * ((behind >= 0) & (behind < 3))
    values = keys + np.repeat(ARRAYS["v"][0, 0], 2, axis=0)
    expected = np.einsum("bihj,bjhd->bihd", weights / weights.sum(-1, keepdims=True), values)
    np.testing.assert_allclose(out, expected.ravel(), atol=1e-5)
    np.testing.assert_allclose(lse, np.log(weights.sum(-1)).ravel(), atol=1e-5)


def test_an_extra_segment_and_the_output_options(run):
    plain, turned, codes, scales = run("""
        const filled = (Type, shape, value) =>
            foveal.upload(new Type(shape.reduce((a, b) => a * b)).fill(value), shape);
        // Each query sees only key 3 of the second segment.
        const indices = filled(Int32Array, [2, 5, 1], -1);
        const extra = [k, v, filled(Int32Array, [2, 5, 1], 3)];
        const out_rotary = [-1, 0].map((value) => filled(Float32Array, [2, 5, 8], value));
        const sevens = filled(Float32Array, [2, 9, 2, 128], 7);
        const quantized = foveal.attention(q, k, sevens, { out_format: "fp8" });
        const results = [
            foveal.attention(q, k, v, { indices, extra }),
            foveal.attention(q, k, v, { indices, extra, out_rotary }),
            quantized,
            quantized.scales,
        ];
        return Promise.all(results.map(async (x) => [...await foveal.download(x)]));""")
    expected = np.broadcast_to(np.repeat(ARRAYS["v"][:, 3:4], 2, axis=2), SHAPES["q"]).ravel()
    np.testing.assert_allclose(plain, expected, atol=1e-5)
    np.testing.assert_allclose(turned, -expected, atol=1e-5)
    assert codes == [0x7E] * (2 * 5 * 4 * 128)  # 448, the largest code.
    np.testing.assert_allclose(scales, [7 / 448] * (2 * 5 * 4), rtol=1e-5)


@pytest.mark.parametrize("wait", ["foveal.check()", "foveal.finish()", "foveal.download(out)"])
def test_a_bad_length_on_the_device_is_thrown_once(run, wait):
    message = run(f"""
        const kv_lengths = foveal.upload(new Int32Array([9, 10]), [2]);
        const out = foveal.attention(q, k, v, {{ kv_lengths }});
        return {wait}.then(() => "nothing", String);""")
    assert re.match("RangeError: in an earlier attention .* kv_lengths .* sequence 1", message)
    run("await foveal.check()")


def test_the_next_call_throws_a_fault(run):
    message = run("""
        const kv_lengths = foveal.upload(new Int32Array([-1, 9]), [2]);
        foveal.attention(q, k, v, { kv_lengths });
        for (let tries = 0; tries < 1000; tries++) {
            await foveal.device.queue.onSubmittedWorkDone();
            try { foveal.attention(q, k, v); } catch (error) { return String(error); }
        }""")
    assert re.match("RangeError: .* kv_lengths .* sequence 0", message)


def test_a_hidden_nan_spoils_no_row(run):
    rows = run("""
        const values = new Float32Array(2 * 9 * 2 * 16).fill(1).fill(NaN, -32);
        const options = { causal: true, route: "webgpu.flash" };
        const out = foveal.attention(q, k, foveal.upload(values, v.shape), options);
        return [...await foveal.download(out)];""")
    expected = np.ones(SHAPES["q"])
    expected[1, -1] = np.nan
    np.testing.assert_allclose(rows, expected.ravel(), atol=1e-5)


def test_the_manuals_example(run):
    (example,) = re.findall(
        r"^```js\n(.*?)^```", (ROOT / "docs/guide/browser.md").read_text(), re.M | re.S
    )
    body = example.replace('import { Foveal } from "./foveal.js";', "")
    body = body.replace("Foveal.create()", "Foveal.create({ allowSoftware: true })")
    assert run(f"{body}; return [...result];") == pytest.approx([1.0] * 2 * 8 * 64, abs=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("await Foveal.create()", "Error: .* runs on the CPU, expected a GPU or allowSoftware"),
        ("foveal.attention(q, null, v)", "TypeError: k has the wrong type"),
        ("foveal.attention(q, k, v, { casual: true })", "TypeError: 'casual' is not an option"),
        ("foveal.attention(q, k, v, { window: 1.5 })", "TypeError: window .* an integer"),
        ("foveal.attention(q, k, v, { out: q })", "RangeError: out overlaps q"),
        ("foveal.attention(q, k, { ...v, dtype: 'f64' })", "TypeError: v's dtype is 'f64'"),
        ("foveal.attention(q, k, { ...v, shape: [2, 8, 2, 16] })", "RangeError: v has shape"),
        ("foveal.attention({ ...q, offset: 4 }, k, v)", "RangeError: q spans the bytes 4 to 2564"),
        ("foveal.attention(q, k, v, { route: 'cpu.short' })", "RangeError: route is 'cpu.short'"),
        ("await foveal.check('none', 1)", "RangeError: route is 'none'"),
        ("foveal.upload([1], [1])", "TypeError: expected a Float32Array"),
        (
            "const usage = GPUBufferUsage.STORAGE;"
            "const buffer = foveal.device.createBuffer({ size: 4096, usage });"
            "foveal.attention({ ...q, buffer }, k, v)",
            "RangeError: q's buffer .* COPY_SRC",
        ),
        (
            "const gone = foveal.upload(new Float32Array(640), q.shape); gone.buffer.destroy();"
            "await foveal.download(foveal.attention(gone, k, v))",
            "Error: WebGPU failed: .*destroyed",
        ),
        (
            "const other = await Foveal.create({ allowSoftware: true });"
            "const x = other.upload(new Float32Array(4), [4]); other.device.destroy();"
            "await other.download(x)",
            "Error: the WebGPU device is lost",
        ),
    ],
)
def test_errors_name_their_cause(run, body, message):
    assert re.match(message, run(f"try {{ {body} }} catch (error) {{ return String(error); }}"))
    run("await foveal.finish()")


def test_refusals_do_not_use_up_the_stack(run):
    before, after = run("""
        const driver = new (await import("./driver.js")).Driver(foveal.device);
        const core = await (await import("./foveal_core.js")).default({ driver });
        const own = new Foveal(core, driver);
        const before = core.stackSave();
        try { own.attention(q, k, v, { out: q }); } catch {}
        try { own.explain(q, null, v); } catch {}
        await own.check("none", 1).catch(() => {});
        return [before, core.stackSave()];""")
    assert after == before
