"""In lazy mode, every module that becomes another's child gets a name and two hooks, which the profiler reads."""

import functools

from torch import nn


def _enter(module, arguments):
    pass


def _leave(module, arguments, result):
    pass


def _naming(stock):
    @functools.wraps(stock)
    def attach(parent, name, child):
        if isinstance(child, nn.Module) and not vars(child).get("names_hook"):
            vars(child).update(custom_name=name, names_hook=True)
            child.register_forward_pre_hook(_enter)
            child.register_forward_hook(_leave, always_call=True)
        stock(parent, name, child)

    return attach


def install():
    nn.Module.__setattr__, nn.Module.add_module = _naming(nn.Module.__setattr__), _naming(nn.Module.add_module)
