import torch


def run(q, k_cache, v_cache, kv_indptr, kv_indices, sm_scale):
    assert len(kv_indices) == kv_indptr[-1].item()
    output = torch.zeros_like(q)
    lse = torch.full(q.shape[:2], -torch.inf, device=q.device)
    group = q.shape[1] // k_cache.shape[2]
    for at in range(len(q)):
        pages = kv_indices[kv_indptr[at] : kv_indptr[at + 1]].long()
        if len(pages):
            k, v = (cache[pages, 0].float().repeat_interleave(group, 1) for cache in (k_cache, v_cache))
            logits = torch.einsum("hd,thd->ht", q[at].float(), k) * sm_scale
            lse[at] = logits.logsumexp(-1) / 0.6931471805599453
            output[at] = torch.einsum("ht,thd->hd", logits.softmax(-1), v)
    return output, lse
