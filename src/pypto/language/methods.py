"""The operators and methods of `Tensor`."""


class TensorMethods:
    pass
