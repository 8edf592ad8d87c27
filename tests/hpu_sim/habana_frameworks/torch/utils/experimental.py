import types

synDeviceType = types.SimpleNamespace(synDeviceGaudi=0, synDeviceGaudi2=1)


def _get_device_type():
    return synDeviceType.synDeviceGaudi2
