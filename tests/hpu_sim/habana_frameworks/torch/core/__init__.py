from tests.hpu_sim import log, tensors


def mark_step(device_str="", sync=False):
    if tensors.IS_LAZY:
        log.note("mark_step")
