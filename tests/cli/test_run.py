"""`foveal run` on files as people save them."""

import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import foveal
from foveal.cli import run, run_summary

RNG = np.random.default_rng(0)
Q, K, V = (
    RNG.standard_normal(shape, np.float32) for shape in [(2, 5, 4, 8), (2, 9, 2, 8), (2, 9, 2, 8)]
)
QKV = {"q": Q, "k": K, "v": V}


def assert_wrote(path, **options):
    np.testing.assert_allclose(np.load(path), foveal.reference(Q, K, V, **options), atol=1e-5)


def test_the_parts_of_a_tuple_are_arrays_of_their_own(cli):
    listed = np.broadcast_to(np.int32([1, 7]), (2, 5, 2))
    cos, sin = Q[:, :, 0, :2], Q[:, :, 1, :2]
    extra = {"extra_k": V, "extra_v": K, "extra_indices": listed}
    np.savez("extra.npz", **QKV, **extra, out_rotary_cos=cos, out_rotary_sin=sin)
    assert cli("run", "extra.npz", "-o", "out.npy", "--check").status == 0
    assert_wrote("out.npy", extra=(V, K, listed), out_rotary=(cos, sin))

    np.savez("bias.npz", **QKV, b=V[0, 0])
    assert cli("run", "bias.npz", "--qkv-bias-v", "b", "-o", "out.npy", "--check").status == 0
    assert_wrote("out.npy", qkv_bias=(None, None, V[0, 0]))
    cli("run", "bias.npz", "--extra-k", "k").assert_refused("--extra-indices")


@pytest.mark.parametrize(
    ("format", "flags", "options"),
    [
        ("fp8", [], {}),
        ("nvfp4", ["--out-global-scale", 300], {"out_global_scale": np.array(300, "f")}),
    ],
)
def test_a_quantized_output_is_written_with_its_scales(cli, format, flags, options):
    v = np.tile(V, 16)
    np.savez("in.npz", q=Q, k=K, v=v)
    assert cli("run", "in.npz", "--out-format", format, *flags, "--check").status == 0
    expected = foveal.attention(Q, K, v, out_format=format, **options)
    with np.load("foveal-out.npz") as written:
        np.testing.assert_array_equal(written["out"], expected.data)
        np.testing.assert_array_equal(written["out_scales"], expected.scales)
        assert written.get("out_global_scale") == options.get("out_global_scale")
    cli("run", "in.npz", "--out-format", format, "-o", "out.npy").assert_refused("--out-format")


def test_no_file_checks_the_shipped_capture(cli):
    outcome = cli()
    assert outcome.status == 0
    assert "SmolLM2" in outcome.out
    assert "passed against float64 on all 3,456 rows" in outcome.out
    assert load_file("foveal-out.safetensors")["out"].shape == (1, 384, 9, 64)
    assert run.CAPTURE.stat().st_size < 1_000_000


SAVED_FORMS = {
    "plain": QKV,
    "upper case": {name.upper(): a for name, a in QKV.items()},
    "whole words": {"query": Q, "keys": K, "Value": V},
    "fortran order": {name: np.asfortranarray(a) for name, a in QKV.items()},
    "float64": {name: a.astype(np.float64) for name, a in QKV.items()},
    "big endian": {name: a.astype(">f4") for name, a in QKV.items()},
    "one prefix": {"xk": K, "xq": Q, "xv": V, "xo": Q},
    "unnamed": {"arr_0": Q, "arr_1": K, "arr_2": V},
    "other arrays": QKV | {"tokens": np.arange(3)},
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_give_the_same_result(cli, form):
    np.savez_compressed("in.npz", **SAVED_FORMS[form])
    assert cli("run", "in.npz", "-o", "out.npy", "--check").status == 0
    assert_wrote("out.npy")


@pytest.mark.parametrize(
    "files",
    [
        "a b c",
        "Q K V",
        "l0_q l0_k l0_v",
        "xq xk xv",
        "Qcur-0 Kcur-0 Vcur-0",
        "queryStates keyStates valueStates",
        "querystates keystates valuestates",
        "q_v2 k_v2 v_v2",
        "q k_v2 v",
        "xq Kcur value_cache",
        "kv_q kv_k kv_v",
        "qkv0 qkv1 qkv2",
        "q/dump k/dump v/dump",
        "v1/xq v1/xk v1/xv",
    ],
)
def test_three_npy_files_in_the_order_that_a_shell_lists_them(cli, files):
    paths = [Path(f"{name}.npy") for name in files.split()]
    for path, array in zip(paths, QKV.values(), strict=True):
        path.parent.mkdir(exist_ok=True)
        np.save(path, array)
    outcome = cli("run", *sorted(paths))
    assert "q = {}, k = {}, v = {}\n".format(*paths) in outcome.out
    assert_wrote("foveal-out.npy")


@pytest.mark.parametrize("files", ["Kcur a b", "xk xq yk", "l0_q l0_k l0_v l1_q l1_k l1_v"])
def test_names_that_leave_the_assignment_open_are_refused(cli, files):
    for name in files.split():
        np.save(name, K)
    cli("run", *(f"{name}.npy" for name in files.split())).assert_refused("--q ")


def test_bf16_stays_bf16_in_safetensors_and_lse_is_written(cli):
    narrow = {name: a.astype(ml_dtypes.bfloat16) for name, a in QKV.items()}
    save_file(narrow, "in.safetensors")
    assert cli("run", "in.safetensors", "--return-lse").status == 0
    written = load_file("foveal-out.safetensors")
    out, lse = foveal.attention(*narrow.values(), return_lse=True)
    assert written["out"].dtype == ml_dtypes.bfloat16
    assert written["out"].tobytes() == out.tobytes()
    np.testing.assert_array_equal(written["lse"], lse)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--causal --q-start 0", {"causal": True, "q_start": 0}),
        ("--window 3 --scale -0.5", {"window": 3, "scale": -0.5}),
        ("--scale -1e-1", {"scale": -0.1}),
        ("--window 2,1 --softcap 1.5", {"window": (2, 1), "softcap": 1.5}),
        ("--kv-lengths 4,9", {"kv_lengths": np.array([4, 9], np.int32)}),
        ("--sinks -1,2,3,4", {"sinks": np.array([-1, 2, 3, 4], np.float32)}),
        ("--mask tril.npy", {"mask": np.tri(5, 9, dtype=bool)}),
        ("--bias in.npz:table", {"bias": np.tri(5, 9, dtype=np.float32)}),
    ],
)
def test_flags_are_the_options_of_the_call(cli, flags, options):
    np.savez("in.npz", **QKV, table=np.tri(5, 9))
    np.save("tril.npy", np.tri(5, 9, dtype=np.int64))
    assert cli("run", "in.npz", "-o", "out.npy", *flags.split()).status == 0
    assert_wrote("out.npy", **options)


def test_a_flag_wins_over_an_option_in_the_file(cli):
    np.savez("in.npz", **QKV, causal=True, scale=2.0)
    assert cli("run", "in.npz", "-o", "out.npy", "--no-causal").status == 0
    assert_wrote("out.npy", scale=2.0)


def test_head_major_files_get_a_hint_and_then_work(cli):
    np.savez("in.npz", **{name: a.swapaxes(1, 2) for name, a in QKV.items()})
    cli("run", "in.npz").assert_refused("--layout bhsd")
    assert cli("run", "in.npz", "--layout", "bhsd", "-o", "out.npy").status == 0
    np.testing.assert_allclose(
        np.load("out.npy").swapaxes(1, 2), foveal.reference(Q, K, V), atol=1e-5
    )


@pytest.mark.parametrize(("heads", "kv_heads", "tokens"), [(8, 8, 128), (12, 12, 50), (32, 8, 16)])
def test_head_major_files_that_fit_both_layouts_need_the_flag(cli, heads, kv_heads, tokens):
    q, k = (RNG.standard_normal((1, n, tokens, 8), np.float32) for n in (heads, kv_heads))
    np.savez("in.npz", q=q, k=k, v=k)
    cli("run", "in.npz").assert_refused("--layout bhsd", "--layout bshd")
    assert cli("run", "in.npz", "--layout", "bshd", "-o", "out.npy").status == 0
    np.testing.assert_allclose(np.load("out.npy"), foveal.reference(q, k, k), atol=1e-5)


def test_the_default_layout_is_named_where_the_other_fits_too(cli):
    np.savez("in.npz", q=K, k=K, v=V)
    assert "would also fit --layout bhsd" in cli("run", "in.npz").out
    np.savez("in.npz", **QKV)
    assert "bhsd" not in cli("run", "in.npz").out


def truncated(name, save):
    save(name)
    Path(name).write_bytes(Path(name).read_bytes()[:-200])


BAD_FILES = {
    "cut.npz": (lambda p: truncated(p, lambda p: np.savez(p, **QKV)), "truncated"),
    "cut.safetensors": (lambda p: truncated(p, lambda p: save_file(QKV, p)), "truncated"),
    "q.npy": (lambda p: truncated(p, lambda p: np.save(p, Q)), "truncated"),
    "objects.npz": (lambda p: np.savez(p, **QKV | {"q": np.array([{}])}), "pickle"),
    "dict.npy": (lambda p: np.save(p, QKV), "pickle"),
    "renamed.npz": (lambda p: Path(p).write_bytes(pickle.dumps(QKV)), "pickle"),
    "model.pt": (lambda p: Path(p).write_bytes(pickle.dumps(QKV)), "pickle"),
    "checkpoint.npz": (lambda p: np.savez(p, **{"archive/data.pkl": Q}), "torch.save"),
    "fp8.safetensors": (lambda p: save_file({"q": Q.astype(ml_dtypes.float8_e4m3fn)}, p), "dtype"),
    "empty.npz": (lambda p: Path(p).touch(), "is empty"),
    "absent.npz": (lambda p: None, "No such file"),
    "no_v.npz": (lambda p: np.savez(p, q=Q, k=K), "found no v"),
    "twice.npz": (lambda p: np.savez(p, **QKV, Q=Q), "q could be"),
    "rank.npz": (lambda p: np.savez(p, **QKV | {"q": Q[0, 0]}), "q has"),
    "widths.npz": (lambda p: np.savez(p, **QKV | {"k": K[..., :4]}), "k has"),
    "text.npz": (lambda p: np.savez(p, **QKV | {"v": V.astype(str)}), "v has dtype"),
    "huge.npz": (lambda p: np.savez(p, **QKV | {"v": np.full(V.shape, 1e300)}), "too large"),
    "additive.npz": (lambda p: np.savez(p, **QKV, mask=np.zeros((5, 9))), "--bias"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_one_line_and_the_output_is_kept(cli, name):
    make, cause = BAD_FILES[name]
    make(name)
    Path("out.npy").write_text("precious")
    cli("run", name, "-o", "out.npy").assert_refused(cause)
    assert Path("out.npy").read_text() == "precious"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o in.npz", "also an input"),
        ("-o missing/out.npy", "not a folder"),
        ("-o out.csv", "expected a .npy"),
        ("-o out.npy --return-lse", "holds one array"),
        ("--route cpu.nothing", "expected one of cpu."),
        ("--backend tpu", "only cpu"),
        ("--kv-lengths 4,10", "kv_lengths"),
        ("--scale 0,5", "one number such as 0.5"),
        ("--window 4,096", "no comma within a number"),
        ("--casual", "unrecognized"),
        ("--window 1.5", "whole numbers"),
    ],
)
def test_bad_flags_are_refused(cli, flags, cause):
    np.savez("in.npz", **QKV)
    cli("run", "in.npz", *flags.split()).assert_refused(cause)
    assert [path.name for path in Path().iterdir()] == ["in.npz"]


@pytest.mark.parametrize("whole_check_flops", [0, 1e9], ids=["sampled", "whole"])
def test_a_wrong_result_fails_the_check_and_is_not_written(cli, monkeypatch, whole_check_flops):
    np.savez("in.npz", **QKV)
    monkeypatch.setattr(run_summary, "_WHOLE_CHECK_FLOPS", whole_check_flops)
    assert cli("run", "in.npz", "--check", "-o", "right.npy").status == 0
    attention = foveal.attention
    monkeypatch.setattr(foveal, "attention", lambda *a, **o: attention(*a, **o) * 1.001)
    outcome = cli("run", "in.npz", "--check", "-o", "wrong.npy")
    assert outcome.status == 1
    assert "FAILED" in outcome.out
    assert not Path("wrong.npy").exists()


def test_names_in_a_file_cannot_control_the_terminal(cli):
    np.savez("in.npz", **QKV, **{"\x1b[2J[bold]": Q})
    outcome = cli("run", "in.npz")
    assert "\x1b" not in outcome.out
    assert "[2J[bold]" in outcome.out


def test_a_name_beyond_the_locale_is_escaped(cli):
    np.savez("in.npz", **QKV, clé=Q)
    sys.stdout.reconfigure(encoding="ascii")
    assert r"'cl\xe9'" in cli("run", "in.npz").out


def test_a_replaced_output_keeps_its_permissions(cli):
    np.savez("in.npz", **QKV)
    Path("out.npy").touch(mode=0o600)
    cli("run", "in.npz", "-o", "out.npy")
    assert_wrote("out.npy")
    assert Path("out.npy").stat().st_mode & 0o777 == 0o600


LONG = dict(zip("qkv", RNG.standard_normal((3, 1, 300, 2, 64), np.float32), strict=True))
HALVES = {name: a.astype(np.float16) for name, a in LONG.items()}


def padded(bias):
    return LONG | {"causal": True, "bias": np.where(np.arange(300) < 100, bias, 0)}


def with_cancelling_channels():
    q, k = LONG["q"].copy(), LONG["k"].copy()
    q[..., [0, -1]], k[..., [0, -1]] = (90.1, 90.1), (80.3, -80.3)
    return LONG | {"q": q, "k": k}


OWN_ROUNDING = {
    "large scores": {"q": Q + 20, "k": K / 10 + 20, "v": V},
    "cancelling channels": with_cancelling_channels(),
    **{f"bias {bias:g}": padded(bias) for bias in (-1e2, -1e4, -65504, -1e7, -1e8, -1e9, -3e38)},
    "alibi far away": LONG | {"alibi": [0.5, 0.25], "q_start": 100_000},
    "f16 near 1e-4": HALVES | {"v": HALVES["v"] * np.float16(1e-4)},
    "f16 near 1e-6": {name: a * np.float16(1e-6) for name, a in HALVES.items()},
    "one channel of values": LONG | {"v": LONG["v"][..., :1]},
}


@pytest.mark.parametrize("case", OWN_ROUNDING)
def test_the_inputs_own_rounding_passes_the_check(cli, case):
    np.savez("in.npz", **OWN_ROUNDING[case])
    outcome = cli("run", "in.npz", "--check")
    assert outcome.status == 0, outcome.out


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_the_names_of_sdpas_arguments(cli, name):
    added = RNG.standard_normal((5, 9), np.float32)
    mask = added > -1 if name == "mask" else added
    np.savez("in.npz", **QKV, attn_mask=mask, is_causal=True)
    assert cli("run", "in.npz", "-o", "out.npy").status == 0
    assert_wrote("out.npy", causal=True, q_start=0, **{name: mask})
    assert (
        cli("run", "in.npz", "-o", "out.npy", "--no-causal", f"--{name}", "attn_mask").status == 0
    )
    assert_wrote("out.npy", **{name: mask})


def test_the_names_of_flash_attns_arguments(cli):
    packed = {name: x.reshape(-1, *x.shape[2:]) for name, x in QKV.items()}
    np.savez(
        "in.npz", **packed, cu_seqlens_q=[0, 5, 10], cu_seqlens_k=[0, 9, 18], softmax_scale=0.1
    )
    assert cli("run", "in.npz", "-o", "out.npy").status == 0
    expected = foveal.reference(Q, K, V, scale=0.1)
    np.testing.assert_allclose(np.load("out.npy").reshape(Q.shape), expected, atol=1e-5)
