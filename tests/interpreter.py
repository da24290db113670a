"""Triton's interpreter, made to round as a GPU does, and to work out only once what it would at every operation."""

import contextlib
import dataclasses
import functools
from unittest import mock

import torch
import triton.language as tl
from triton.runtime import interpreter


@contextlib.contextmanager
def mended():
    with _rounding_like_a_gpu(), _patching_once_a_launch(), _remembering_types(), _skipping_unused_checks():
        yield


@contextlib.contextmanager
def _rounding_like_a_gpu():
    """It truncates to bfloat16, where the compiled kernels round to nearest.

    It multiplies bfloat16 matrices as if their bits were integers. That of 3.6 also takes a loop's bound in a way that
    numpy 2.4 refuses.
    """
    convert, patch_tensor = interpreter._convert_float, interpreter._patch_lang_tensor

    def convert_through_torch(data, source, destination, rounding):
        if (source, destination) == (tl.float32, tl.bfloat16):
            return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
        if (source, destination) == (tl.bfloat16, tl.float32):
            return torch.tensor(data).view(torch.bfloat16).float().numpy()
        return convert(data, source, destination, rounding)

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def widened_dot(builder, a, b, *others):
        if a.dtype.scalar == tl.bfloat16:
            a, b = (builder.create_fp_to_fp(x, tl.float32, None) for x in (a, b))
        return dot(builder, a, b, *others)

    dot = interpreter.InterpreterBuilder.create_dot
    with (
        mock.patch.multiple(interpreter, _convert_float=convert_through_torch, _patch_lang_tensor=patch_with_index),
        mock.patch.object(interpreter.InterpreterBuilder, "create_dot", widened_dot),
    ):
        yield


@contextlib.contextmanager
def _patching_once_a_launch():
    """It patches `triton.language` again at every call of a device function."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched_for = set()

    def patch_once(function):
        if function.__module__ in patched_for:
            return None  # only a launch's first call uses the result
        patched_for.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*arguments, **keywords):
        patched_for.clear()
        return launch(*arguments, **keywords)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
    ):
        yield


@contextlib.contextmanager
def _remembering_types():
    """Making and comparing the types of its values takes it longer than the arithmetic. A type's name is its key."""
    broadcast = interpreter.TritonSemantic.broadcast_impl_value
    with_element = tl.block_type.with_element_ty

    def broadcast_if_needed(semantic, left, right):
        if left.type.is_block() and right.type.is_block() and left.handle.data.shape == right.handle.data.shape:
            return left, right
        return broadcast(semantic, left, right)

    def by_name(function):
        known = {}

        def remembered(*types):
            key = tuple([each.name for each in types])
            if key not in known:
                known[key] = function(*types)
            return known[key]

        return remembered

    in_builder = by_name(functools.partial(tl.block_type.to_ir, builder=interpreter.interpreter_builder))
    make_tensor = tl.tensor.__init__

    @by_name
    def fields(of_type):
        blank = object.__new__(tl.tensor)
        make_tensor(blank, None, of_type)
        return vars(blank)

    def fill_tensor(tensor, handle, type):
        vars(tensor).update(fields(type), handle=handle)

    with (
        mock.patch.object(interpreter.TritonSemantic, "broadcast_impl_value", broadcast_if_needed),
        mock.patch.object(interpreter, "_get_np_dtype", by_name(interpreter._get_np_dtype)),
        mock.patch.object(tl.block_type, "with_element_ty", by_name(with_element)),
        mock.patch.object(tl.block_type, "to_ir", lambda of_type, _: in_builder(of_type)),
        mock.patch.object(tl.tensor, "__init__", fill_tensor),
    ):
        yield


def _skipping_unused_checks():
    """It tests every integer operation for overflow, and drops the answer unless its option `debug` is on."""
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    return mock.patch.object(builder, "options", options)
