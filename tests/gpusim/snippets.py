"""Runs a few lines of PTX, for the emulator's own tests."""

from tests.gpusim import machine

_KERNEL = """
.visible .entry snippet(.param .u64 snippet_param_0)
{{
    ld.param.b64 %rd_data, [snippet_param_0];
    mov.u32 %r_thread, %tid.x;
    mov.u32 %r_block, %ctaid.x;
    mad.wide.u32 %rd_own, %r_thread, 4, %rd_data;
    mad.lo.u32 %r_shared, %r_thread, 4, global_smem;
    {body}
    ret;
}}
"""


def run_snippet(body, data, blocks=1, sample=None):
    """Each block has two warps, and a word of shared memory for each thread.

    `%rd_own` and `%r_shared` are the addresses of the thread's word in `data` and in shared memory.
    """
    return machine.run(_KERNEL.format(body=body), (blocks, 1, 1), 64, 256, [data], sample)
