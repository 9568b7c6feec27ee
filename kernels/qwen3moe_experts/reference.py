import torch

aten = torch.ops.aten


def run(indices, x, x2, experts_gate_up_proj, experts_down_proj):
    batch = x.shape[0]
    length = x.shape[1]
    sort, sort2 = aten.sort(indices.reshape(4 * batch * length))
    floor_divide = aten.floor_divide(sort2, 4)
    index = aten.index(x.reshape(batch * length, 1024), [floor_divide])
    index2 = aten.index(x2.reshape(4 * batch * length), [sort2])
    histc = aten.histc(sort.to(torch.int32), 32, max=31)
    cumsum = aten.cumsum(histc, 0, dtype=torch.int32)
    ge = aten.ge(sort, 32)
    aten.masked_fill_(index, ge.reshape(4 * batch * length, 1), 0.0)
    grouped_mm = aten._grouped_mm(index, experts_gate_up_proj.transpose(-2, -1), cumsum)
    masked_fill = aten.masked_fill(grouped_mm, ge.reshape(4 * batch * length, 1), 0.0)
    silu = aten.silu(masked_fill.chunk(2, -1)[0])
    mul = aten.mul(silu, masked_fill.chunk(2, -1)[1])
    grouped_mm2 = aten._grouped_mm(mul, experts_down_proj.transpose(-2, -1), cumsum)
    masked_fill2 = aten.masked_fill(grouped_mm2, ge.reshape(4 * batch * length, 1), 0.0)
    mul2 = aten.mul(masked_fill2, index2.reshape(4 * batch * length, 1))
    empty_like = aten.empty_like(sort2)
    arange = aten.arange(4 * batch * length, device=indices.device)
    aten.index_put_(empty_like, [sort2], arange)
    index3 = aten.index(mul2, [empty_like])
    sum_ = aten.sum(index3.reshape(batch * length, 4, 1024), [1])
    return sum_.contiguous()


def inputs(device):
    return {
        "experts_gate_up_proj": torch.randn([32, 1024, 1024], device=device) / 1024**0.5,
        "experts_down_proj": torch.randn([32, 1024, 512], device=device) / 512**0.5,
    }
