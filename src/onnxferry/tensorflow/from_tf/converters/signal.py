"""Complex numbers and Fourier transforms."""

import numpy as np
import onnx_ir as ir

from onnxferry.tensorflow.from_tf.builder import DOUBLE, TfBuilder
from onnxferry.tensorflow.from_tf.converters.special import atan2
from onnxferry.tensorflow.from_tf.registry import converts
from onnxferry.tensorflow.from_tf.values import Complex


@converts("Complex")
def join(b: TfBuilder, real: ir.Value, imag: ir.Value) -> Complex:
    return Complex(b.Expand(real, b.sizes(imag)), b.Expand(imag, b.sizes(real)))


@converts("Real", on_complex=True)
def real_part(b: TfBuilder, z: Complex) -> ir.Value:
    return z.real


@converts("Imag", on_complex=True)
def imaginary_part(b: TfBuilder, z: Complex) -> ir.Value:
    return z.imag


@converts("Cast", on_complex=True)
def cast(b: TfBuilder, z: Complex) -> Complex | ir.Value:
    if b.source.outputs[0].dtype.is_bool:
        b.refuse("it is not converted from complex numbers to bool.")
    return z if b.source.outputs[0].dtype.is_complex else z.real


@converts("Conj", on_complex=True)
def conjugate(b: TfBuilder, z: Complex) -> Complex:
    return Complex(z.real, b.Neg(z.imag))


@converts("ComplexAbs", on_complex=True)
def modulus(b: TfBuilder, z: Complex) -> ir.Value:
    # The parts are not squared, since that overflows or vanishes long before the result does.
    sizes = b.Abs(z.real), b.Abs(z.imag)
    larger, smaller = b.Max(*sizes), b.Min(*sizes)
    ratio = b.Where(b.Equal(larger, smaller), 1, b.Div(smaller, larger))
    return b.Mul(larger, b.Sqrt(b.Add(b.Mul(ratio, ratio), 1)))


@converts("Angle", on_complex=True)
def angle(b: TfBuilder, z: Complex) -> ir.Value:
    return atan2(b, z.imag, z.real)


@converts("Mul", on_complex=True)
def multiply(b: TfBuilder, x: Complex, y: Complex) -> Complex:
    return Complex(
        b.Sub(b.Mul(x.real, y.real), b.Mul(x.imag, y.imag)), b.Add(b.Mul(x.real, y.imag), b.Mul(x.imag, y.real))
    )


@converts("Square", on_complex=True)
def square(b: TfBuilder, z: Complex) -> Complex:
    return multiply(b, z, z)


@converts("RealDiv Div", on_complex=True)
def divide(b: TfBuilder, x: Complex, y: Complex) -> Complex:
    size = modulus(b, y)
    turned = multiply(b, x, Complex(b.Div(y.real, size), b.Neg(b.Div(y.imag, size))))
    return Complex(b.Div(turned.real, size), b.Div(turned.imag, size))


@converts("Exp", on_complex=True)
def exponential(b: TfBuilder, z: Complex) -> Complex:
    size = b.Exp(z.real)
    return Complex(b.Mul(size, b.Cos(z.imag)), b.Where(b.Equal(z.imag, 0), 0, b.Mul(size, b.Sin(z.imag))))


def _transform(b: TfBuilder, z: Complex | ir.Value, axis: int, *, inverse: bool = False) -> Complex:
    """Along one axis, counted from the end. Of a real tensor, only the half that is not redundant."""
    is_real = isinstance(z, ir.Value)
    parts = [b.move_axis(part, axis, -1) for part in ([z] if isinstance(z, ir.Value) else [z.real, z.imag])]
    batch, length = b.sizes(parts[0], range(b.rank(parts[0]) - 1)), b.dim(parts[0], -1)
    signals = b.Concat(*(b.reshape(part, b.product(batch), length, 1) for part in parts), axis=2)
    # Unless the length is a power of two, ONNX Runtime loses three digits in float.
    known = b.known(length)
    if known is None or int(known.item()).bit_count() != 1:
        signals = b.cast(signals, DOUBLE)
    result = b.cast(b.DFT(signals, inverse=inverse, onesided=is_real, axis=np.int64(1)), b.dtype(parts[0]))
    length = b.Add(b.Div(length, 2), 1) if is_real else length
    real, imag = (b.reshape(part, batch, length) for part in b.split(result, [1, 1], 2))
    real.shape = imag.shape = ir.Shape(
        [*(b.shape(parts[0]) or ())[:-1], None if known is None else b.fixed(length, "length")[0]]
    )
    return Complex(b.move_axis(real, -1, axis), b.move_axis(imag, -1, axis))


def _axes(b: TfBuilder) -> range:
    return range(-{"2D": 2, "3D": 3}.get(b.source.type[-2:], 1), 0)


def _fitted(b: TfBuilder, x: ir.Value, lengths: ir.Value) -> ir.Value:
    """The last axes, cut or filled with zeros to these lengths."""
    axes = list(_axes(b))
    missing = b.Max(b.Sub(lengths, b.sizes(x, axes)), 0)
    padded = b.pad(x, b.ints(*[0] * b.rank(x)), b.ints(*[0] * (b.rank(x) - len(axes)), missing))
    result, known = b.Slice(padded, [0] * len(axes), lengths, axes), b.known(lengths)
    result.shape = ir.Shape(
        [*(b.shape(x) or ())[: axes[0]], *([None] * len(axes) if known is None else known.tolist())]
    )
    return result


@converts("FFT FFT2D FFT3D IFFT IFFT2D IFFT3D", on_complex=True)
def fourier(b: TfBuilder, z: Complex) -> Complex:
    for axis in _axes(b):
        z = _transform(b, z, axis, inverse=b.source.type.startswith("I"))
    return z


@converts("RFFT RFFT2D RFFT3D")
def real_fourier(b: TfBuilder, x: ir.Value, lengths: ir.Value) -> Complex:
    z = _transform(b, _fitted(b, x, b.vector(lengths)), -1)
    for axis in _axes(b)[:-1]:
        z = _transform(b, z, axis)
    return z


@converts("IRFFT IRFFT2D IRFFT3D", on_complex=True)
def inverse_real_fourier(b: TfBuilder, z: Complex, lengths: ir.Value) -> ir.Value:
    lengths, outer = b.vector(lengths), _axes(b)[:-1]
    length = b.Gather(lengths, [-1])
    halves = b.ints(*(b.Gather(lengths, [axis]) for axis in outer), b.Add(b.Div(length, 2), 1))
    z = Complex(_fitted(b, z.real, halves), _fitted(b, z.imag, halves))
    for axis in outer:
        z = _transform(b, z, axis, inverse=True)
    # The second half of the spectrum mirrors the first.
    places = b.count_to(length)
    sources = b.Min(places, b.Sub(length, places))
    real, imag = (b.Gather(part, sources, axis=-1) for part in (z.real, z.imag))
    return _transform(b, Complex(real, b.Where(b.Equal(sources, places), imag, b.Neg(imag))), -1, inverse=True).real
