from tests.hpu_sim import tensors


def is_lazy():
    return tensors.IS_LAZY
