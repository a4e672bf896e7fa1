"""GELU and hard swish as exporters spell them out, pixels that lie on ties, and windows that runtimes dispute."""

import itertools

import numpy as np

from tests.onnx_models import parse

_NUMBERS = """root = {1.4142135}, inverse = {0.70710677}, zero = {0}, half = {0.5}, one = {1}, two = {2}, three = {3},
    six = {6}, sixth = {0.16666667}, cubic = {0.044715}, slope = {0.7978845608}"""
_ERF = "a = Div(x, root)  e = Erf(a)  p = Add(e, one)"
_TANH = "a = Pow(x, three)  b = Mul(a, cubic)  c = Add(x, b)  d = Mul(c, slope)  t = Tanh(d)  p = Add(t, one)"
_CLIP = "a = Add(x, three)  c = Clip(a, zero, six)"
#: Each with the activation that it is, if any.
SPELLINGS = {
    f"{_ERF}  m = Mul(x, p)  y = Mul(m, half)": "gelu",
    f"{_ERF}  m = Mul(x, p)  y = Div(m, two)": "gelu",
    "a = Mul(inverse, x)  e = Erf(a)  p = Add(one, e)  m = Div(x, two)  i = Identity(m)  y = Mul(p, i)": "gelu",
    f"{_TANH}  m = Mul(x, half)  y = Mul(m, p)": "gelu",
    f"{_ERF.replace('Add', 'Sum')}  m = Mul(half, x)  y = Mul(m, p)": "gelu",
    f"{_TANH.replace('Add', 'Sum')}  m = Mul(half, x)  y = Mul(m, p)": "gelu",
    "a = Sum(x, three, one)  c = Clip(a, zero, six)  m = Mul(x, c)  y = Div(m, six)": None,
    f"{_CLIP}  m = Mul(x, c)  y = Div(m, six)": "hardswish",
    f"{_CLIP}  m = Div(c, six)  y = Mul(x, m)": "hardswish",
    "a = Add(x, three)  r = Relu(a)  c = Min(six, r)  m = Mul(c, sixth)  y = Mul(m, x)": "hardswish",
    "h = HardSigmoid<alpha=0.16666667>(x)  y = Mul(x, h)": "hardswish",
    "h = HardSigmoid(x)  y = Mul(x, h)": None,
    "a = Add(x, three)  r = Relu(a)  c = Min(r, six, two)  m = Mul(x, c)  y = Div(m, six)": None,
    f"{_CLIP}  m = Mul(a, c)  y = Div(m, six)": None,
    f"{_CLIP}  m = Mul(x, c)  y = Div(m, higher)": None,
}
X = np.linspace(-8, 8, 161, dtype=np.float32)


def spelled(nodes):
    numbers = ", ".join(f"float {number.strip()}" for number in _NUMBERS.split(","))
    return parse(f"g (float[{X.size}] x) => (y) <{numbers}, float[1, 1] higher = {{6}}> {{ {nodes} }}", 18)


def resizes_on_ties():
    """A model and its input. Each Resize takes another pixel if its coordinates are rounded in another way."""
    forms = [
        (3, 2.4, "half_pixel_symmetric", "floor"),
        (5, 0.6, "half_pixel_symmetric", "floor"),
        (7, 0.6, "half_pixel_symmetric", "round_prefer_floor"),
        (20, 0.3, "half_pixel", "round_prefer_ceil"),
    ]
    nodes = [
        f"""s{k} = Constant<value_floats=[{scale}]>()
        y{k} = Resize<coordinate_transformation_mode="{mapping}", nearest_mode="{rounding}">(x{k}, , s{k})"""
        for k, (_, scale, mapping, rounding) in enumerate(forms)
    ]
    feeds = {f"x{k}": np.arange(form[0], dtype=np.float32) for k, form in enumerate(forms)}
    inputs = ", ".join(f"float[{len(x)}] {name}" for name, x in feeds.items())
    return parse(f"g ({inputs}) => (y0, y1, y2, y3) {{ {' '.join(nodes)} }}", 19), feeds


def grid_samples_on_ties(*sizes):
    """A model with each form of the nearest GridSample, and places on, and just beside, the edges between pixels."""
    forms = list(itertools.product(("zeros", "border", "reflection"), (0, 1)))
    nodes = [
        f'y{k} = GridSample<mode="nearest", padding_mode="{padding}", align_corners={corners}>(x, grid)'
        for k, (padding, corners) in enumerate(forms)
    ]
    steps = np.float32([step / count for count in range(1, 8) for step in range(-5 * count, 5 * count)])
    places, rng = np.concatenate([steps, np.nextafter(steps, 9), np.nextafter(steps, -9)]), np.random.default_rng(0)
    grid = rng.choice(places, (2, *[1] * (len(sizes) - 1), 2000, len(sizes)))
    x = np.arange(1, 1 + 6 * np.prod(sizes), dtype=np.float32).reshape(2, 3, *sizes)
    text = f"g (float{list(x.shape)} x, float{list(grid.shape)} grid) => (y0, y1, y2, y3, y4, y5)"
    return parse(f"{text} {{ {' '.join(nodes)} }}", 20), {"x": x, "grid": grid}


def same_padded(op, mode, stride, size, kernel=1):
    """A window on one axis, whose size may be a name."""
    form = f'auto_pad="{mode}", kernel_shape=[{kernel}], strides=[{stride}]'
    weight = f"<float[1, 1, {kernel}] w = {{{', '.join('1' * kernel)}}}>"
    return parse(f"g (float[1, 1, {size}] x) => (y) {weight} {{ y = {op}<{form}>(x{', w' * (op == 'Conv')}) }}", 21)
