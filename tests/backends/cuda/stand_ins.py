"""Stands in for NVIDIA's libraries, on the CPU."""

import ctypes
import functools
import re

import numpy as np
import scipy.linalg

from pullback.backends.cuda import libraries


def view(address, shape, dtype, strides=None):
    """Strides are in elements."""
    dtype = np.dtype(dtype)
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype)
    strides = [n * dtype.itemsize for n in strides] if strides else np.empty(shape, dtype).strides
    return np.lib.stride_tricks.as_strided(first, shape, strides)


class Library:
    """The routines as NVIDIA documents them. Matrices are stored by columns."""

    def __init__(self, current_stream, log):
        self.current_stream, self.log = current_stream, log

    def __getattr__(self, name):
        def call(handle, *args):
            if "Create" in name or re.search("Set(Math|Workspace)", name):
                return 0
            values = [getattr(x, "_obj", x).value for x in args]
            if "SetStream" in name:
                assert (values[0] or 0) == self.current_stream().ptr
            elif name.endswith("_bufferSize"):
                args[-1]._obj.value = 5
            else:
                self.log.append(name)
                precision, routine = re.fullmatch(r"cu(?:blas|solverDn)([SD]?)(\w+?)(?:_v2)?", name).groups()
                dtype = np.dtype("d" if precision == "D" else "f")
                self.current_stream().submit(functools.partial(getattr(Routines(dtype), routine), *values))
            return 0

        return call


class Routines:
    def __init__(self, dtype):
        self.dtype = dtype

    def matrix(self, address, rows, columns, leading):
        assert leading >= rows
        return view(address, (rows, columns), self.dtype, (1, leading))

    def run(self, routine, info, *args, **options):
        *results, view(info, (), np.int32)[()] = scipy.linalg.get_lapack_funcs(routine, dtype=self.dtype)(
            *args, **options
        )
        return results

    def GemmStridedBatchedEx(self, transa, transb, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        assert (alpha, beta, compute, algorithm) == (1, 0, 70 if c[1] == 1 else 68, -1)

        def batch(address, type, leading, stride, rows, columns, transposed):
            assert leading >= (columns if transposed else rows)
            dtype = {0: "float32", 1: "float64", 2: "float16", 14: "bfloat16"}[type]
            return view(address, (count, rows, columns), dtype, (stride, *(1, leading)[:: -1 if transposed else 1]))

        wide = np.float64 if compute == 70 else np.float32
        with np.errstate(all="ignore"):
            batch(*c, m, n, 0)[:] = batch(*a, m, k, transa).astype(wide) @ batch(*b, k, n, transb).astype(wide)

    def trsm(self, right, upper, transposed, unit, m, n, alpha, a, lda, b, ldb):
        assert (right, unit, alpha) == (0, 0, 1)
        a, b = self.matrix(a, m, m, lda), self.matrix(b, m, n, ldb)
        b[:] = scipy.linalg.get_blas_funcs("trsm", dtype=self.dtype)(1, a, b, lower=not upper, trans_a=transposed)

    def getrf(self, m, n, a, lda, work, pivots, info):
        a = self.matrix(a, m, n, lda)
        a[:], order = self.run("getrf", info, a)
        view(pivots, order.shape, np.int32)[:] = order + 1

    def getrs(self, transposed, n, count, a, lda, pivots, b, ldb, info):
        a, b = self.matrix(a, n, n, lda), self.matrix(b, n, count, ldb)
        (b[:],) = self.run("getrs", info, a, view(pivots, (n,), np.int32) - 1, b, trans=transposed)

    def potrf(self, upper, n, a, lda, work, length, info):
        a = self.matrix(a, n, n, lda)
        (a[:],) = self.run("potrf", info, a, lower=not upper, clean=False)

    def syevd(self, vectors, upper, n, a, lda, values, work, length, info):
        a = self.matrix(a, n, n, lda)
        view(values, (n,), self.dtype)[:], a[:] = self.run("syevd", info, a, compute_v=vectors, lower=not upper)

    def geqrf(self, m, n, a, lda, scales, work, length, info):
        a = self.matrix(a, m, n, lda)
        a[:], view(scales, (min(m, n),), self.dtype)[:], _ = self.run("geqrf", info, a)

    def orgqr(self, m, n, k, a, lda, scales, work, length, info):
        a = self.matrix(a, m, n, lda)
        a[:], _ = self.run("orgqr", info, a, view(scales, (k,), self.dtype))

    def gesvd(self, jobu, jobvt, m, n, a, lda, values, u, ldu, vt, ldvt, work, length, real_work, info):
        assert m >= n
        assert jobu == jobvt
        options = {"compute_uv": jobu != ord("N"), "full_matrices": jobu == ord("A")}
        left, view(values, (n,), self.dtype)[:], right = self.run("gesdd", info, self.matrix(a, m, n, lda), **options)
        if options["compute_uv"]:
            self.matrix(u, *left.shape, ldu)[:], self.matrix(vt, *right.shape, ldvt)[:] = left, right


def stand_in_for_libraries(patch, current_stream, log):
    patch.setattr(libraries, "_library", lambda name: Library(current_stream, log))
