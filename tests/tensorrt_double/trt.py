"""The `tensorrt` module. Its names are checked against the real bindings of each version."""

import enum
from types import SimpleNamespace

from tests.tensorrt_double.building import building_classes
from tests.tensorrt_double.running import running_classes


class Dims:
    """Not a tuple, and without a length if the tensor is unknown."""

    def __init__(self, sizes):
        self._sizes = sizes

    def __len__(self):
        return -1 if self._sizes is None else len(self._sizes)

    def __getitem__(self, index):
        return self._sizes[index]


def tensorrt(gpu, version):
    major = int(version.split(".")[0])
    loggers = []

    def named(name, members):
        """`members` says of each name whether this version has it."""
        return enum.IntEnum(
            name, [word for words, has in members.items() if has for word in words.split()], start=0
        )

    class ILogger:
        Severity = named("Severity", {"INTERNAL_ERROR ERROR WARNING INFO VERBOSE": True})

        def log(self, severity, msg):
            raise NotImplementedError

    class IProgressMonitor:
        def phase_start(self, phase_name, parent_phase, num_steps):
            raise NotImplementedError

        def step_complete(self, phase_name, step):
            raise NotImplementedError

        def phase_finish(self, phase_name):
            raise NotImplementedError

    class Native:
        """Takes no new attributes, and lives and dies within a CUDA context."""

        def __new__(cls, *_):
            gpu.require(gpu.is_current, f"{cls.__name__} was created without a current context")
            gpu.objects.add(self := super().__new__(cls))
            return self

        def __setattr__(self, name, value):
            gpu.require(name.startswith("_") or hasattr(type(self), name), f"there is no attribute {name}")
            super().__setattr__(name, value)

        def __del__(self):
            if not gpu.is_current:
                gpu.violations.append(f"{type(self).__name__} was destroyed without a current context")

    def use_logger(logger):
        loggers.append(logger)
        gpu.require(isinstance(logger, ILogger) and logger is loggers[0], "a second logger")

    def refuse(result, message):
        loggers[0].log(ILogger.Severity.ERROR, message)
        return result

    def init_libnvinfer_plugins(logger, namespace):
        use_logger(logger)
        return not gpu.fails("init_libnvinfer_plugins") or refuse(False, "as the test wished")

    enums = [
        named("DataType", {"FLOAT HALF INT8 INT32 BOOL UINT8": True, "INT64": major > 8}),
        named("BuilderFlag", {"TF32": True, "FP16 INT8 OBEY_PRECISION_CONSTRAINTS": major < 11}),
        named("NetworkDefinitionCreationFlag", {"EXPLICIT_BATCH": major < 11, "STRONGLY_TYPED": major > 8}),
        named("LayerType", {"ELEMENTWISE CAST QUANTIZE DEQUANTIZE": True}),
        named("TensorIOMode", {"NONE INPUT OUTPUT": True}),
        named("TensorFormat", {"LINEAR CHW4": True}),
        named("TensorLocation", {"DEVICE HOST": True}),
        named("ErrorCode", {"INVALID_GRAPH UNSUPPORTED_NODE": True}),
    ]
    members = {each.__name__: each for each in (*enums, Dims, ILogger, init_libnvinfer_plugins)}
    shared = SimpleNamespace(
        **members, version=version, major=major, Native=Native, use_logger=use_logger, refuse=refuse
    )
    classes = [
        *building_classes(gpu, shared),
        *running_classes(gpu, shared),
        *[IProgressMonitor] * (major > 8),
    ]
    return members | {each.__name__: each for each in classes} | {"__version__": version}
