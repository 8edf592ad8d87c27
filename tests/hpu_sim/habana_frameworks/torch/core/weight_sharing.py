"""In lazy mode, a parameter changes its class when its module is asked for it or moved, on any device.

The module also notes each name that it has been asked for.
"""

from torch import Tensor, nn


class HabanaParameterWrapper(nn.Parameter):
    pass


def _converted(value):
    if type(value) is nn.Parameter:
        value.__class__ = HabanaParameterWrapper
    return value


def install():
    stock_getattr, stock_to, stock_new = nn.Module.__getattr__, nn.Module.to, nn.Parameter.__new__

    def lookup(module, name):
        value = stock_getattr(module, name)
        vars(module).setdefault("checked_parameters", set()).add(name)
        return _converted(value)

    def to(module, *args, **kwargs):
        for parameter in stock_to(module, *args, **kwargs).parameters():
            _converted(parameter)
        return module

    def new(kind, data=None, requires_grad=True):
        if type(data) is HabanaParameterWrapper:
            return Tensor._make_subclass(kind, data, requires_grad)
        return stock_new(kind, data, requires_grad)

    nn.Module.__getattr__, nn.Module.to, nn.Parameter.__new__ = lookup, to, new
