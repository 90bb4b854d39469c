"""For type checkers only: the methods and operators that `numpy.methods` gives to `Array`."""


class ArrayMethods:
    __slots__ = ()
