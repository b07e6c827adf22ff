"""A compiled program, called like a function."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tvm

from tuner.files import PathLike
from tuner.host import strays, threads
from tuner.host.hooks import hooked, own_threads
from tuner.host.loading import LAUNCH, uses
from tuner.runtime import saved
from tuner.runtime.arrays import NUMPY, TVM, Kind, adopt, kind_of
from tuner.runtime.binary import Binary
from tuner.runtime.code import Code
from tuner.runtime.entries import Entries
from tuner.runtime.provenance import Origin, Outcome
from tuner.runtime.signature import Signature, value_of

_MAX_BINDINGS = 4096


class _Binding(NamedTuple):
    """All that follows from the types, shapes, dtypes and devices of a call's arrays."""

    kinds: list[Kind]
    converters: list[Callable[[Any], Any]]
    allocators: list[Callable[[], Any]]
    convert_result: Callable[[Any], Any] | None  # if compiled code cannot take a fresh one as it is
    scalars: list[int]
    launch: Callable[..., None]


class Kernel:
    """Made by `compile`, `tune` and `load`. Safe to call from several threads."""

    def __init__(self, signature: Signature, code: Code, origins: Sequence[Origin] = ()) -> None:
        self.signature = signature
        self.code = code
        self.origins = tuple(origins)
        self.tuning: Outcome | None = None
        self._bindings: dict[Any, _Binding] = {}

    def __repr__(self) -> str:
        return f"<Kernel {self.signature}>"

    def __reduce__(self) -> tuple[Any, ...]:
        binary = None if self.code.library else Binary.of(self.code.module)
        code = self.code._replace(module=None)
        return _rebuilt, (self.signature, code, self.origins, binary), {"tuning": self.tuning}

    def source(self) -> str:
        """The generated code: LLVM IR for a CPU, CUDA C for a GPU."""
        return self.code.source

    def save(self, path: PathLike) -> None:
        """Writes a shared library for `tuner.load`, or for TVM's runtime alone."""
        saved.write(path, self.signature, self.code, self.origins)

    def __call__(
        self, *arrays: Any, out: Any = None, sizes: Mapping[str, int] | None = None
    ) -> tuple[Any, ...]:
        """One array per input gives one per output, of the first input's kind, or `out` filled.

        `sizes` gives the symbolic sizes that no shape fixes.
        """
        if len(arrays) != len(self.signature.inputs):
            names = ", ".join(parameter.name for parameter in self.signature.inputs)
            raise TypeError(f"the kernel takes one array for each of ({names}); got {len(arrays)}")
        outs = () if out is None else self._outs(out)
        given = arrays + outs
        try:
            key: Any = (
                *[(type(a), a.shape, a.dtype, a.device) for a in given],
                *(sizes.items() if sizes else ()),
            )
            binding = self._bindings.get(key)
        except (AttributeError, TypeError):
            key = binding = None
        if binding is None:
            if key is None or not all(map(kind_of, given)):
                return self._call_adopted(arrays, outs, sizes)
            if (
                self.code.requirements.gpu_arch
                and all(kind_of(a) is NUMPY for a in given)
                and given
            ):
                return self._call_uploaded(arrays, outs, sizes)
            if len(self._bindings) >= _MAX_BINDINGS:
                self._bindings.clear()
            binding = self._bindings[key] = self._bind(given, sizes)
        if outs:
            return self._call_into(binding, arrays, outs)
        results = [allocate() for allocate in binding.allocators]
        binding.launch(
            *[convert(a) for convert, a in zip(binding.converters, arrays)],  # noqa: B905
            *(map(binding.convert_result, results) if binding.convert_result else results),
            *binding.scalars,
        )
        return tuple(results)

    @functools.cached_property
    def function(self) -> Any:
        """The bare TVM function: dense inputs, outputs that overlap nothing, then scalars."""
        code = self.code
        code.requirements.check()
        is_ir = not code.library and not code.requirements.gpu_arch
        return (hooked(code.module, code.source, code.launcher) if is_ir else code.module)[
            code.symbol
        ]

    @functools.cached_property
    def _gpu(self) -> int:
        """Where the kernel runs when no array names a GPU."""
        usable = self.code.requirements.gpus()
        return self.code.gpu if self.code.gpu in usable else min(usable, default=0)

    def _outs(self, out: Any) -> tuple[Any, ...]:
        outs = tuple(out) if isinstance(out, list | tuple) else (out,)
        if len(outs) != len(self.signature.outputs):
            names = ", ".join(parameter.name for parameter in self.signature.outputs)
            raise TypeError(f"out needs one array for each of ({names}); got {len(outs)}")
        return outs

    def _sizes(self, given: Sequence[Any], sizes: Mapping[str, int] | None) -> dict[str, int]:
        described = [(tuple(a.shape), (kind_of(a) or NUMPY).dtype(a)) for a in given]
        return self.signature.bind(described, sizes)

    def _bind(self, given: Sequence[Any], sizes: Mapping[str, int] | None) -> _Binding:
        signature, on_gpu = self.signature, self.code.requirements.gpu_arch is not None
        sizes = self._sizes(given, sizes)
        kinds = [kind_of(array) or NUMPY for array in given]
        places = [kind.place(array) for kind, array in zip(kinds, given, strict=True)]
        gpu = next((place for place in places if place.startswith("cuda")), f"cuda:{self._gpu}")
        wanted = gpu if on_gpu else "cpu"
        for position, place in enumerate(places):
            if place != wanted:
                raise ValueError(f"{signature.label(position)} must be on {wanted}, not {place}")
        self.code.requirements.check(tvm.device(wanted).index)
        models = [(kind, array.device) for kind, array in zip(kinds, given, strict=True)]
        kind, device = models[0] if models else (TVM, tvm.device(gpu)) if on_gpu else (NUMPY, "cpu")
        models = models[len(signature.inputs) :] or [(kind, device)] * len(signature.outputs)
        function = self.function
        if on_gpu:
            code = self.code
            entries = Entries(code.module, code.symbol, signature.checks, code.library)
            function = kind.launcher(entries, device)
        if signature.checks:
            function = strays.explaining(function, signature.checks, sizes)
        # TVM rejects the strides that NumPy and PyTorch give to arrays with no elements.
        empties = {
            position: tvm.runtime.empty(shape, parameter.dtype, tvm.device(wanted))
            for position, parameter in enumerate(signature.inputs + signature.outputs)
            if 0 in (shape := parameter.shape_at(sizes))
        }

        threaded = self.code.launcher is own_threads and uses(self.code.source, LAUNCH)

        def launch(*args: Any) -> None:
            if threaded:
                threads.spread_workers()
            function(*[empties.get(position, arg) for position, arg in enumerate(args)])

        return _Binding(
            kinds,
            [each.argument for each in kinds],
            [
                each.allocator(output.shape_at(sizes), output.dtype, where)
                for output, (each, where) in zip(signature.outputs, models, strict=True)
            ],
            kind.argument if kind is NUMPY else None,
            [value_of(scalar, sizes) for scalar in signature.scalars],
            launch if empties or threaded else function,
        )

    def _call_into(
        self, binding: _Binding, arrays: tuple[Any, ...], outs: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        """Compiled code assumes no aliasing, so an `out` that overlaps anything is filled after."""
        kinds, args = binding.kinds, list(arrays)
        for position, (out, allocate) in enumerate(
            zip(outs, binding.allocators, strict=True), len(args)
        ):
            kind = kinds[position]
            if not kind.is_writable(out):
                raise ValueError(f"{self.signature.label(position)} is read-only")
            direct = kind.is_dense(out)
            for other_kind, other in zip(kinds, args, strict=False):
                direct = direct and other_kind is kind and not kind.overlap(out, other)
            args.append(out if direct else allocate())
        binding.launch(*[k.argument(a) for k, a in zip(kinds, args, strict=True)], *binding.scalars)
        for position, out in enumerate(outs, len(arrays)):
            kinds[position].deliver(args[position], out)
        return outs

    def _call_adopted(
        self, arrays: tuple[Any, ...], outs: tuple[Any, ...], sizes: Mapping[str, int] | None
    ) -> tuple[Any, ...]:
        signature = self.signature
        for position, out in enumerate(outs, len(arrays)):
            if not kind_of(out):
                raise TypeError(f"{signature.label(position)} must be a NumPy, torch or TVM array")
        adopted = [
            adopt(array, parameter.dtype, signature.label(position))
            for position, (array, parameter) in enumerate(
                zip(arrays, signature.inputs, strict=True)
            )
        ]
        return self(*adopted, out=outs or None, sizes=self._sizes([*adopted, *outs], sizes))

    def _call_uploaded(
        self, arrays: tuple[Any, ...], outs: tuple[Any, ...], sizes: Mapping[str, int] | None
    ) -> tuple[Any, ...]:
        """NumPy arrays go to the GPU and back."""
        sizes = self._sizes(arrays + outs, sizes)
        self.code.requirements.check()
        uploaded = [tvm.runtime.tensor(array, tvm.cuda(self._gpu)) for array in arrays]
        results = tuple(result.numpy() for result in self(*uploaded, sizes=sizes))
        strays.raise_pending()
        for result, out in zip(results, outs, strict=False):
            NUMPY.deliver(result, out)
        return outs or results


def load(path: PathLike) -> Kernel:
    """The kernel that `Kernel.save` wrote. It is native code: load only files you trust."""
    return Kernel(*saved.read(path))


def _rebuilt(
    signature: Signature, code: Code, origins: Sequence[Origin], binary: Binary | None
) -> Kernel:
    code = code._replace(module=binary.load()) if binary else code.with_library_loaded()
    return Kernel(signature, code, origins)
