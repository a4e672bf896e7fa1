"""The 64-bit hashes with which TensorFlow puts strings into buckets."""

_MASK = 2**64 - 1
K0, K1, K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_MURMUR, _TENSORFLOW_SEED = 0xC6A4A7935BD1E995, 0xDECAFCAFFE


def murmur64(data: bytes) -> int:
    """MurmurHash64A, with TensorFlow's seed."""
    state = (_TENSORFLOW_SEED ^ len(data) * _MURMUR) & _MASK
    for start in range(0, len(data), 8):
        word = _word(data, start)
        if start + 8 <= len(data):
            word = _mix(word * _MURMUR) * _MURMUR
        state = (state ^ word) * _MURMUR & _MASK
    return _mix(_mix(state) * _MURMUR)


def fingerprint64(data: bytes) -> int:
    """FarmHash's Fingerprint64."""
    size = len(data)
    factor = K2 + 2 * size
    if size > 64:
        return _long_fingerprint(data)
    if size > 16:
        first, second = _word(data, 0) * (K2 if size > 32 else K1), _word(data, 8)
        third = _word(data, size - 8) * factor
        partial = _rotate(first + second, 43) + _rotate(third, 30) + _word(data, size - 16) * K2
        result = _pair(partial, first + _rotate(second + K2, 18) + third, factor)
        if size <= 32:
            return result
        fourth, fifth = _word(data, 16) * factor, _word(data, 24)
        sixth, seventh = (partial + _word(data, size - 32)) * factor, (result + _word(data, size - 24)) * factor
        partial = _rotate(fourth + fifth, 43) + _rotate(sixth, 30) + seventh
        return _pair(partial, fourth + _rotate(fifth + first, 18) + sixth, factor)
    if size >= 8:
        head, tail = _word(data, 0) + K2, _word(data, size - 8)
        return _pair(_rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor, factor)
    if size >= 4:
        return _pair(size + (_word(data[:4], 0) << 3), _word(data, size - 4), factor)
    if size:
        return _mix((data[0] + (data[size // 2] << 8)) * K2 ^ (size + (data[-1] << 2)) * K0) * K2 & _MASK
    return K2


def _long_fingerprint(data: bytes) -> int:
    y = (81 * K1 + 113) & _MASK
    x, z = 81 * K2 + _word(data, 0), _mix(y * K2 + 113) * K2
    v = w = (0, 0)
    factor, weight = K1, 1
    # The last block is the last 64 bytes, and so may overlap the one before it.
    for start in [*range(0, len(data) - 64, 64), len(data) - 64]:
        if start == len(data) - 64:
            factor, weight = K1 + ((z & 0xFF) << 1), 9
            v = (v[0] + w[0] + (len(data) - 1) % 64, v[1])
            w = (w[0] + (len(data) - 1) % 64 + v[0], w[1])
        words = [_word(data, start + 8 * place) for place in range(8)]
        x = _rotate(x + y + v[0] + words[1], 37) * factor ^ w[1] * weight
        y = _rotate(y + v[1] + words[6], 42) * factor + v[0] * weight + words[5]
        z = _rotate(z + w[0], 33) * factor
        v, w = _absorb(words[:4], v[1] * factor, x + w[0]), _absorb(words[4:], z + w[1], y + words[2])
        x, z = z, x
    return _pair(_pair(v[0], w[0], factor) + _mix(y) * K0 + z, _pair(v[1], w[1], factor) + x, factor)


def _absorb(words: list[int], first: int, second: int) -> tuple[int, int]:
    first += words[0]
    total = first + words[1] + words[2]
    return (total + words[3]) & _MASK, (_rotate(second + first + words[3], 21) + _rotate(total, 44) + first) & _MASK


def _pair(first: int, second: int, factor: int) -> int:
    return _mix((second ^ _mix((first ^ second) * factor)) * factor) * factor & _MASK


def _word(data: bytes, start: int) -> int:
    return int.from_bytes(data[start : start + 8], "little")


def _rotate(value: int, bits: int) -> int:
    value &= _MASK
    return (value >> bits | value << 64 - bits) & _MASK


def _mix(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47
