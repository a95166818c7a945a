"""Block masks from PyTorch: FlexAttention's, and lists on the device. And padding as a bias."""

import pytest
from torch_support import assert_same, captured, compiled, needs_gpu, on_each_device, qkv, torch

import foveal
from foveal import BlockMask
from foveal.torch import attention, flex_attention

flex = pytest.importorskip("torch.nn.attention.flex_attention")
LENGTH = 300


def exact(q, k, v, visible, bias=0):
    """Tokens come before heads."""
    q, k, v = (x.double().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (q, k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5 + bias
    scores = scores.masked_fill(~visible, -torch.inf)
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v), scores.logsumexp(-1)


def mask_mods(device):
    documents = torch.arange(2 * LENGTH, device=device).view(2, -1) // 170
    return {
        "causal": (lambda b, h, i, j: j <= i, None, None),
        "documents": (lambda b, h, i, j: documents[b][i] == documents[b, j], 2, None),
        "by head": (lambda b, h, i, j: (i - j).abs() < 40 * h + 1, None, 4),
        # Its blocks are shared, and Flex still gives it the true indices in the partial ones.
        "shared": (lambda b, h, i, j: (i + j + b + h) % 3 != 0, None, None),
    }


@on_each_device
@pytest.mark.parametrize("name", ["causal", "documents", "by head", "shared"])
def test_flex_attention(device, name):
    q, k, v = qkv(sq=LENGTH, sk=LENGTH, d=64, device=device, dtype=torch.float16)
    mask_mod, batch, heads = mask_mods(device)[name]
    mask = flex.create_block_mask(mask_mod, batch, heads, LENGTH, LENGTH, device)
    visible = flex.create_mask(mask_mod, 2, 4, LENGTH, LENGTH, device)
    operands = [x.transpose(1, 2) for x in (q, k, v)]
    out, lse = flex_attention(*operands, block_mask=mask, enable_gqa=True, return_lse=True)
    exact_out, exact_lse = exact(q, k, v, visible)
    assert_same(out.transpose(1, 2), exact_out)
    torch.testing.assert_close(lse.double(), exact_lse, atol=1e-4, rtol=0)


def test_flex_attention_sees_what_a_mask_mod_captures_now():
    q, k, v = (x.transpose(1, 2) for x in qkv(hkv=4))
    limit = torch.tensor(3)
    mask = flex.create_block_mask(lambda b, h, i, j: j < limit, None, None, 5, 9, "cpu")
    for keys in 3, 7:
        limit.fill_(keys)
        out = flex_attention(q, k, v, block_mask=mask)
        assert_same(out, flex_attention(q, k[:, :, :keys], v[:, :, :keys]))


def test_what_flex_attention_refuses():
    q, k, v = (x.transpose(1, 2) for x in qkv(hkv=4))
    with pytest.raises(NotImplementedError, match=r"score_mod is given.*softcap, alibi"):
        flex_attention(q, k, v, lambda score, *_: score)
    longer = flex.create_block_mask(lambda b, h, i, j: j <= i + b, None, None, 6, 9, "cpu")
    with pytest.raises(ValueError, match="made for 6 queries"):
        flex_attention(q, k, v, block_mask=longer)
    with pytest.raises(ValueError, match="reads its batch index"):
        BlockMask.from_flex(longer)


def lists_and_mask(device, seed):
    generator = torch.Generator().manual_seed(seed)
    lists = torch.randint(0, 5, (2, 2, 3, 2), generator=generator, dtype=torch.int32).to(device)
    shown = (lists[..., None] == torch.arange(5, device=device)).any(-2)
    dense = shown.repeat_interleave(2, 1).repeat_interleave(128, 2).repeat_interleave(64, 3)
    return lists, dense[..., :LENGTH, :LENGTH]


def by_lists(q, k, v, lists):
    return attention(q, k, v, block_mask=BlockMask.from_lists(lists, LENGTH, (128, 64)))


@on_each_device
def test_lists_are_compiled(device):
    q, k, v = qkv(sq=LENGTH, sk=LENGTH, device=device)
    lists, dense = lists_and_mask(device, 0)
    assert_same(compiled(by_lists, device)(q, k, v, lists), exact(q, k, v, dense)[0])


def test_gradients_under_a_block_mask():
    operands = [x.requires_grad_() for x in qkv(sq=LENGTH, sk=LENGTH)]
    lists, dense = lists_and_mask("cpu", 1)
    ours = torch.autograd.grad(by_lists(*operands, lists).square().sum(), operands)
    right = torch.autograd.grad(exact(*operands, dense)[0].square().sum(), operands)
    torch.testing.assert_close(ours, right, atol=1e-5, rtol=1e-4)


@needs_gpu
def test_a_graph_follows_its_lists_and_garbage_is_reported():
    q, k, v = qkv(sq=LENGTH, sk=LENGTH, d=64, device="cuda", dtype=torch.bfloat16)
    lists, _ = lists_and_mask("cuda", 0)
    by_lists(q, k, v, lists)
    graph, out = captured(lambda: by_lists(q, k, v, lists))
    others, dense = lists_and_mask("cuda", 2)
    lists.copy_(others)
    graph.replay()
    assert_same(out, exact(q, k, v, dense)[0])
    lists[1, 0, 0] = torch.tensor([2**31 - 1, -(2**31)])
    graph.replay()
    with pytest.raises(ValueError, match="a block mask's lists had a value"):
        foveal.check()


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("twist", ["none", "padded rows", "nan", "huge score"])
def test_padding_of_the_lowest_value_is_left_out_only_where_that_changes_nothing(dtype, twist):
    """The call is long enough for its bias to be sorted."""
    generator = torch.Generator("cuda").manual_seed(0)
    q, k, v = torch.randn(3, 1, 4096, 24, 128, generator=generator, device="cuda", dtype=dtype)
    rows, keys = torch.arange(4096, device="cuda")[:, None], torch.arange(4096, device="cuda")
    visible = (keys <= rows) & ((keys >= 1000) | ((keys == rows) & (twist != "padded rows")))
    bias = q.new_zeros(()).where(visible, torch.finfo(dtype).min)
    if twist == "nan":
        v[0, 4000, 0, 5] = torch.nan
    if twist == "huge score":
        q[0, 1500, 0], k[0, 4000, 0] = 200, 200
    out = attention(q, k, v, bias=bias)[:, :, :1]
    if twist == "nan":
        assert out[..., 5].isnan().all()
        return
    scores = (q[0, :, 0].double() @ k[0, :, 0].double().T * 128**-0.5 + bias).float()
    right = scores.double().softmax(-1) @ v[0, :, 0].double()
    assert ((out[0, :, 0] - right).norm(dim=-1) / right.norm(dim=-1)).max() < 0.02


@on_each_device
@pytest.mark.parametrize("is_bias", [False, True])
def test_a_held_mask_follows_writes_and_the_reset(device, is_bias):
    length = 4096 if device == "cuda" else 200
    q, k, v = qkv(sq=length, sk=length, h=16, d=128, device=device, dtype=torch.float16)
    place = torch.arange(length, device=device)

    def documents(span):
        shown = place[:, None] // span == place // span
        return torch.where(shown, 0, torch.finfo(q.dtype).min).half() if is_bias else shown

    def check():
        options = {"bias" if is_bias else "mask": mask}
        alone = foveal.attention(q, k, v, **options)
        for _ in range(2):
            assert_same(foveal.attention(q, k, v, step=step, **options), alone)

    step, mask = foveal.Step(), documents(length // 8)
    step.hold(mask)
    check()
    mask.copy_(documents(length // 3))
    check()
    step.reset()
    for span in length // 5, length // 2:
        mask.data.copy_(documents(span))
        check()
    with pytest.raises(TypeError, match="mask has dtype"):
        step.hold(place.int())


@on_each_device
def test_a_held_mask_follows_writes_in_inference_mode(device):
    with torch.inference_mode():
        q, k, v = qkv(sq=512, sk=512, h=16, d=128, device=device, dtype=torch.float16)
        place = torch.arange(512, device=device)
        step, mask = foveal.Step(), place[:, None] // 128 == place // 128
        step.hold(mask)
        foveal.attention(q, k, v, mask=mask, step=step)
        mask.logical_not_()
        alone = foveal.attention(q, k, v, mask=mask)
        assert_same(foveal.attention(q, k, v, mask=mask, step=step), alone)


def test_partial_blocks_without_their_bits_are_refused():
    q, k, v = qkv(sq=8, sk=8)
    whole = foveal.BlockMask.from_dense(torch.ones(8, 8, dtype=torch.bool).tril(), 4)
    with pytest.raises(ValueError, match="int32 blocks and no bits"):
        foveal.attention(q, k, v, block_mask=foveal.BlockMask(whole.blocks, 8, 4))
