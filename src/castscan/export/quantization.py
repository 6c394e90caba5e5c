"""Post-training INT8 quantization of an OpenVINO graph."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from castscan.export.gptq import quantize_weights
from castscan.inference.runtimes import disable_telemetry
from castscan.inference.runtimes.openvino import COMPILE_CONFIG

_MAX_FAN_IN = 1200  # GPTQ's memory is quadratic in a filter's fan-in, and wider layers benefit least
_PATCHES_PER_CROP = 512  # sampled from each layer's input


def quantize_graph(graph: Any, crops: Sequence[NDArray[np.uint8]], seed: int = 0) -> Any:
    disable_telemetry()
    import nncf

    nncf.set_log_level(logging.ERROR)
    return nncf.quantize(
        _apply_gptq(graph.clone(), crops, np.random.default_rng(seed)),
        nncf.Dataset(crops),
        subset_size=len(crops),
        preset=nncf.QuantizationPreset.MIXED,
        ignored_scope=nncf.Scope(names=_find_decoder_nodes(graph), validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            # Without VNNI, a CPU adds pairs of products in 16 bits, which 8-bit weights would overflow.
            overflow_fix=nncf.OverflowFix.ENABLE,
            disable_bias_correction=True,  # it doubles the run time without reducing the score error
        ),
    )


def _apply_gptq(graph: Any, crops: Sequence[NDArray[np.uint8]], rng: np.random.Generator) -> Any:
    import openvino

    layers = [node for node in graph.get_ordered_ops() if _is_gptq_eligible(node)]
    activation_graph = openvino.Model([layer.input_value(0) for layer in layers], graph.get_parameters())
    compute_activations = openvino.compile_model(activation_graph, "CPU", COMPILE_CONFIG)
    weights = [layer.input_value(1).get_node().data for layer in layers]
    hessians = [np.zeros((filters[0].size,) * 2) for filters in weights]
    for crop in crops:
        for hessian, filters, activations in zip(hessians, weights, compute_activations(crop).to_tuple(), strict=True):
            patches = _sample_patches(activations[0], filters.shape[2:], rng)
            hessian += patches @ patches.T
    for layer, filters, hessian in zip(layers, weights, hessians, strict=True):
        quantized = quantize_weights(filters.reshape(len(filters), -1), hessian).reshape(filters.shape)
        layer.input(1).replace_source_output(openvino.op.Constant(np.ascontiguousarray(quantized)).output(0))
    return graph


def _sample_patches(
    activations: NDArray[np.float32], kernel_size: tuple[int, int], rng: np.random.Generator
) -> NDArray[np.float64]:
    """Return the im2col columns of random positions in `activations`."""
    padding = [(0, 0), *((size // 2, size // 2) for size in kernel_size)]
    windows = sliding_window_view(np.pad(activations, padding), kernel_size, (1, 2))
    rows, columns = (rng.integers(size, size=_PATCHES_PER_CROP) for size in windows.shape[1:3])
    return windows[:, rows, columns].transpose(0, 2, 3, 1).reshape(-1, _PATCHES_PER_CROP).astype(np.float64)


def _is_gptq_eligible(node: Any) -> bool:
    """Exclude depthwise convolutions: they keep all 8 bits, so round-to-nearest is sufficient."""
    if not (node.get_type_name() == "Convolution" and _is_conv_layer(node)):
        return False
    weights = node.input_value(1).get_node()
    return bool(weights.get_type_name() == "Constant" and weights.data[0].size <= _MAX_FAN_IN)


def _find_decoder_nodes(graph: Any) -> list[str]:
    """Return the names of the nodes after the last layers. They compute coordinates, which need more than 8 bits."""
    upstream_names = set()
    nodes = graph.get_ordered_ops()
    for node in reversed(nodes):
        if node.get_friendly_name() in upstream_names or _is_conv_layer(node):
            upstream_names.add(node.get_friendly_name())
            upstream_names.update(source.get_node().get_friendly_name() for source in node.input_values())
    return [node.get_friendly_name() for node in nodes if node.get_friendly_name() not in upstream_names]


def _is_conv_layer(node: Any) -> bool:
    """Exclude the convolution in YOLOv5's decoder, which has one output channel."""
    return node.get_type_name() in ("Convolution", "GroupConvolution") and node.get_output_partial_shape(0)[1] != 1
