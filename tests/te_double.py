"""A stand-in for Transformer Engine on the CPU, with each release's signatures.

It multiplies the bytes that it is given as cuBLAS would read them, and shares no code with reftrain.
Arguments that we never pass are left out, so that passing one fails.
"""

from functools import cache
from types import SimpleNamespace

import torch

RELEASES = ["2.8.0", "2.10.0", "2.11.0", "2.12.0", "2.21.0"]
STREAMS = 4
WORKSPACE_BYTES = 4096


class TensorBefore212:
    def __new__(
        cls, *, shape, dtype, rowwise_data, rowwise_scale_inv, columnwise_data, columnwise_scale_inv, fp8_dtype,
        quantizer,
    ):  # fmt: skip
        self = object.__new__(cls)
        self.element, self.swizzled = fp8_dtype, False
        self.held = {True: (rowwise_data, rowwise_scale_inv), False: (columnwise_data, columnwise_scale_inv)}
        return self


class TensorFrom212(TensorBefore212):
    def __new__(cls, *, with_gemm_swizzled_scales, **fields):
        self = super().__new__(cls, **fields)
        self.swizzled = with_gemm_swizzled_scales
        return self


class Double:
    """Its methods can be overridden to plant a fault."""

    def __init__(self, release):
        self.minor = int(release.split(".")[1])
        self.calls = []  # dense or grouped
        self.addresses = []  # of each operand's data and scales

    def modules(self):
        @cache
        def get_cublas_workspace(device, ub, grouped_gemm):
            spaces = [torch.empty(WORKSPACE_BYTES, dtype=torch.uint8) for _ in range(STREAMS if grouped_gemm else 1)]
            return spaces if grouped_gemm else spaces[0]

        def dense_210(A, B, out_dtype=None, accumulate=False, layout="TN", out=None, use_split_accumulator=False):
            return dense_28(
                A,
                B,
                get_cublas_workspace(None, False, False),
                out_dtype,
                accumulate,
                layout,
                out,
                use_split_accumulator,
            )

        def dense_28(
            A, B, workspace, out_dtype=None, accumulate=False, layout="TN", out=None, use_split_accumulator=False
        ):
            assert workspace.dtype == torch.uint8
            assert use_split_accumulator
            assert out_dtype == out.dtype
            self.calls.append("dense")
            self.gemm(A, B, out, layout, accumulate)

        def grouped_28(
            A, B, out, out_dtype, workspaces, layout="TN", m_splits=None, accumulate=False, use_split_accumulator=False
        ):
            assert len({space.data_ptr() for space in workspaces}) == STREAMS
            assert use_split_accumulator
            assert len(m_splits) == len(A) > 0
            self.calls.append("grouped")
            self.grouped_gemm(A, B, out, layout, accumulate)

        def grouped_210(A, B, out, out_dtype, **options):
            return grouped_28(A, B, out, out_dtype, get_cublas_workspace(None, False, True), **options)

        def grouped_211(A, B, out, quantization_params, out_dtype, **options):
            assert quantization_params[0] is None
            return grouped_210(A, B, out, out_dtype, **options)

        gemms = SimpleNamespace(general_gemm=dense_28, general_grouped_gemm=grouped_28)
        if self.minor >= 10:
            gemms.general_gemm, gemms.get_cublas_workspace = dense_210, get_cublas_workspace
            gemms.general_grouped_gemm = grouped_210 if self.minor == 10 else grouped_211
        return {
            "transformer_engine.pytorch.cpp_extensions.gemm": gemms,
            "transformer_engine.pytorch.tensor.mxfp8_tensor": SimpleNamespace(
                MXFP8Tensor=TensorFrom212 if self.minor >= 12 else TensorBefore212
            ),
            "transformer_engine_torch": SimpleNamespace(
                DType=SimpleNamespace(kFloat8E4M3="e4m3", kFloat8E5M2="e5m2"), get_num_cublas_streams=lambda: STREAMS
            ),
        }

    def grouped_gemm(self, A, B, out, layout, accumulate):
        for a, b, one in zip(A, B, out, strict=True):
            self.gemm(a, b, one, layout, accumulate)

    def gemm(self, a, b, out, layout, accumulate):
        """Blocks run along the summed axis, so the layout decides which orientation is read."""
        turn_a, turn_b = {"TN": (True, False), "NN": (False, False), "NT": (False, True)}[layout]
        a, b = self.values(a, rowwise=turn_a), self.values(b, rowwise=not turn_b)
        product = (b.T if turn_b else b) @ (a.T if turn_a else a)
        assert product.shape == out.shape
        out.copy_(product + out if accumulate else product)

    def values(self, tensor, rowwise):
        if isinstance(tensor, torch.Tensor):
            return tensor.double()
        data, scales = tensor.held[rowwise]
        assert data is not None, "the layout reads the other orientation"
        assert data.dtype == scales.dtype == torch.uint8
        assert not tensor.swizzled
        self.addresses.append((data.data_ptr(), scales.data_ptr()))
        elements = self.elements(data, tensor.element)
        if rowwise:
            return elements * self.gains(scales, *data.shape)
        return elements * self.gains(scales.T, *data.T.shape).T

    def elements(self, data, element):
        return data.view({"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[element]).double()

    def gains(self, scales, lines, length):
        blocks = length // 32
        assert scales.shape == (-(-lines // 128) * 128, -(-blocks // 4) * 4), "scales must fill whole tiles"
        assert not scales[lines:].any(), "the padding must be zero"
        assert not scales[:, blocks:].any(), "the padding must be zero"
        return (2.0 ** (scales[:lines, :blocks].double() - 127)).repeat_interleave(32, dim=1)
