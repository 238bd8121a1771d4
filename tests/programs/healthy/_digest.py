"""A short hash of tensors' values, so that any changed bit changes what a program prints."""

import hashlib


def digest(*tensors):
    return hashlib.sha1(repr([tensor.tolist() for tensor in tensors]).encode()).hexdigest()[:10]
