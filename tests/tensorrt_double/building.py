"""The parser and the builder. A plan is a line of JSON, and then an ONNX model."""

import json

import onnx
from google.protobuf.message import DecodeError

from tests.tensorrt_double.arithmetic import FLOAT, HALF, as_on_a_gpu, element_types

_REFUSED = {"Det", "NonMaxSuppression", "NonZero", "Unique"}
_LAYER_TYPES = {"Cast": "CAST", "QuantizeLinear": "QUANTIZE", "DequantizeLinear": "DEQUANTIZE"}
_TYPE_NAMES = {1: "FLOAT", 2: "UINT8", 3: "INT8", 6: "INT32", 7: "INT64", 9: "BOOL", 10: "HALF"}


def _sizes(value):
    return [size.dim_value if size.HasField("dim_value") else -1 for size in value.type.tensor_type.shape.dim]


def building_classes(gpu, trt):
    platform = [trt.version, gpu.name]

    def type_of(element_type):
        return trt.DataType.__members__.get(_TYPE_NAMES.get(element_type), trt.DataType.INT32)

    class ITensor:
        name = dtype = shape = None

        def __init__(self, name, element_type, sizes=None):
            self.name, self.dtype, self.shape = name, type_of(element_type), trt.Dims(sizes)

    class ILayer:
        type = None
        num_inputs = property(lambda self: len(self._inputs))
        num_outputs = property(lambda self: len(self._outputs))

        def __init__(self, node, types):
            self._inputs = [ITensor(name, types.get(name)) if name else None for name in node.input]
            self._outputs = [ITensor(name, types.get(name)) for name in node.output]
            self.type = trt.LayerType[_LAYER_TYPES.get(node.op_type, "ELEMENTWISE")]
            self._output_types = {}

        def get_input(self, index):
            return self._inputs[index]

        def get_output(self, index):
            return self._outputs[index]

        if trt.major < 11:
            precision = None

            def set_output_type(self, index, dtype):
                self._output_types[index] = dtype

    class INetworkDefinition(trt.Native):
        num_inputs = property(lambda self: len(self._inputs))
        num_layers = property(lambda self: len(self._layers))

        def __init__(self, flags):
            self._flags = {flag.name for flag in trt.NetworkDefinitionCreationFlag if flags >> flag & 1}
            self._model, self._inputs, self._layers = None, [], []

        def get_input(self, index):
            return self._inputs[index]

        def get_layer(self, index):
            return self._layers[index]

    class ParserError:
        def __init__(self, code, description, node=-1):
            self._facts = code, description, node

        def code(self):
            return self._facts[0]

        def desc(self):
            return self._facts[1]

        def node(self):
            return self._facts[2]

    class OnnxParser(trt.Native):
        num_errors = property(lambda self: len(self._errors))

        def __init__(self, network, logger):
            trt.use_logger(logger)
            self._network, self._errors = network, []

        def get_error(self, index):
            return self._errors[index]

        def parse(self, model):
            network = self._network
            try:
                if trt.major == 8 and "EXPLICIT_BATCH" not in network._flags:
                    raise ValueError("the network needs EXPLICIT_BATCH")
                parsed = onnx.ModelProto.FromString(model)
                # This refuses external data, an order that is not topological, and operands of mixed types.
                onnx.checker.check_model(parsed)
                types, graph = element_types(parsed), parsed.graph
                if any(types[value.name] not in _TYPE_NAMES for value in (*graph.input, *graph.output)):
                    raise ValueError("an input or output has an unsupported type")
                if {value.name for value in graph.input} & {value.name for value in graph.output}:
                    raise ValueError("an input that is an output would be renamed")
            except (DecodeError, ValueError, onnx.checker.ValidationError, RuntimeError) as error:
                self._errors = [ParserError(trt.ErrorCode.INVALID_GRAPH, str(error))]
                return False
            refused = [index for index, node in enumerate(graph.node) if node.op_type in _REFUSED]
            self._errors = [ParserError(trt.ErrorCode.UNSUPPORTED_NODE, "false", index) for index in refused]
            network._model, network._types = parsed, types
            network._inputs = [ITensor(value.name, types[value.name], _sizes(value)) for value in graph.input]
            network._layers = [ILayer(node, types) for node in graph.node]
            return not refused

    class IOptimizationProfile:
        def __init__(self):
            self._shapes = {}

        def set_shape(self, input, min, opt, max):
            self._shapes[input] = list(min), list(opt), list(max)

    class ITimingCache:
        def __init__(self, content):
            self._content = content

        def serialize(self):
            return None if gpu.fails("serialize") else memoryview(json.dumps(platform).encode())

    class IBuilderConfig(trt.Native):
        if trt.major > 8:
            progress_monitor = None

        def __init__(self):
            self._flags, self._profile, self._timings = {"TF32"}, {}, b""

        def set_flag(self, flag):
            self._flags.add(flag.name)

        def clear_flag(self, flag):
            self._flags.discard(flag.name)

        def add_optimization_profile(self, profile):
            is_sorted = all(list(shapes) == sorted(shapes) for shapes in profile._shapes.values())
            if gpu.fails("add_optimization_profile") or not is_sorted:
                return trt.refuse(-1, "the profile is invalid")
            self._profile = profile._shapes
            return 0

        def create_timing_cache(self, serialized_timing_cache):
            if gpu.fails("create_timing_cache"):
                return trt.refuse(None, "the timing cache is invalid")
            return ITimingCache(bytes(serialized_timing_cache))

        def set_timing_cache(self, cache, ignore_mismatch):
            if gpu.fails("set_timing_cache") or cache._content not in (b"", json.dumps(platform).encode()):
                return trt.refuse(False, "the timing cache is another device's")
            self._timings = cache._content
            return True

    class Builder(trt.Native):
        def __init__(self, logger):
            trt.use_logger(logger)
            if gpu.fails("Builder"):
                raise TypeError("pybind11::init(): factory function returned nullptr")

        def create_network(self, flags=0):
            return (
                trt.refuse(None, "no network") if gpu.fails("create_network") else INetworkDefinition(flags)
            )

        def create_builder_config(self):
            return trt.refuse(None, "no config") if gpu.fails("create_builder_config") else IBuilderConfig()

        def create_optimization_profile(self):
            if gpu.fails("create_optimization_profile"):
                return trt.refuse(None, "no profile")
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            if gpu.fails("build_serialized_network"):
                return trt.refuse(None, "could not find any implementation")
            gpu.calls["build with timings"] += bool(config._timings)
            gpu.require("TF32" not in config._flags, "FP32 would be computed as TF32")
            if any(-1 in tuple(t.shape) and t.name not in config._profile for t in network._inputs):
                return trt.refuse(None, "a dynamic input has no profile")
            if monitor := getattr(config, "progress_monitor", None):
                monitor.phase_start("engine", None, 3)
                if not all(monitor.step_complete("engine", step) for step in range(3)):
                    return trt.refuse(None, "the build was stopped")
                monitor.phase_finish("engine")
            types, graph = network._types, network._model.graph
            rounded = {name for name, element_type in types.items() if element_type == HALF}
            if trt.major < 11 and "STRONGLY_TYPED" not in network._flags:
                if any("QUANT" in each.type.name for each in network._layers) and "INT8" not in config._flags:
                    return trt.refuse(None, "a layer has INT8, and the builder was not told to use it")
                if rounded and "FP16" not in config._flags:
                    return trt.refuse(None, "a layer has FP16, and the builder was not told to use it")
                rounded |= _free_to_round(network, config) if "FP16" in config._flags else set()
            tensors = {
                value.name: (mode, type_of(types[value.name]).name, _sizes(value))
                for mode, values in (("INPUT", graph.input), ("OUTPUT", graph.output))
                for value in values
            }
            header = json.dumps({"platform": platform, "profile": config._profile, "tensors": tensors})
            return memoryview(
                f"{header}\n".encode() + as_on_a_gpu(network._model, rounded).SerializeToString()
            )

    def _free_to_round(network, config):
        """At worst, a weakly typed build takes FP16 wherever it is allowed to."""
        obeys = "OBEY_PRECISION_CONSTRAINTS" in config._flags
        return {
            tensor.name
            for layer in network._layers
            for index, tensor in enumerate(layer._outputs)
            if network._types.get(tensor.name) == FLOAT
            and not (
                obeys
                and layer._output_types.get(index) is trt.DataType.FLOAT
                and (layer.type is trt.LayerType.CAST or layer.precision is trt.DataType.FLOAT)
            )
        }

    return [
        ITensor, ILayer, INetworkDefinition, ParserError, OnnxParser,
        IOptimizationProfile, ITimingCache, IBuilderConfig, Builder,
    ]  # fmt: skip
