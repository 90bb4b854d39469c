"""Stands in for cuBLAS, cuSOLVER and cuSPARSE on the CPU, as NVIDIA documents them, restrictions included.

Parameters and constants have the names that they have in the headers, with which `test_libraries` compares them.
Whatever a routine is free to use as work space, it spoils.
"""

import ctypes
import functools
import itertools
import re

import numpy as np
import scipy.linalg
import scipy.sparse

from pullback.backends.cuda import libraries

CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_C_32F, CUDA_C_64F, CUDA_R_16BF = 0, 1, 2, 4, 5, 14
CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_FILL_MODE_LOWER, CUBLAS_FILL_MODE_UPPER = 0, 1, 0, 1
CUBLAS_SIDE_LEFT, CUBLAS_DIAG_NON_UNIT, CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F, CUBLAS_GEMM_DEFAULT = 0, 0, 68, 70, -1
CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
CUSOLVER_EIG_MODE_NOVECTOR, CUSOLVER_EIG_MODE_VECTOR = 0, 1
CUSPARSE_OPERATION_NON_TRANSPOSE, CUSPARSE_OPERATION_TRANSPOSE = 0, 1
CUSPARSE_INDEX_64I, CUSPARSE_INDEX_BASE_ZERO, CUSPARSE_ORDER_ROW = 3, 0, 2
CUSPARSE_SPMV_ALG_DEFAULT, CUSPARSE_SPMV_CSR_ALG2, CUSPARSE_SPMM_ALG_DEFAULT, CUSPARSE_SPMM_CSR_ALG3 = 0, 3, 0, 12

DTYPES = {CUDA_R_32F: "f", CUDA_R_64F: "d", CUDA_R_16F: "e", CUDA_R_16BF: "bfloat16", CUDA_C_32F: "F", CUDA_C_64F: "D"}
TRANSPOSED = {CUBLAS_OP_N: False, CUBLAS_OP_T: True}
LOWER = {CUBLAS_FILL_MODE_LOWER: True, CUBLAS_FILL_MODE_UPPER: False}
VECTORS = {CUSOLVER_EIG_MODE_NOVECTOR: False, CUSOLVER_EIG_MODE_VECTOR: True}
SPARSE_TRANSPOSED = {CUSPARSE_OPERATION_NON_TRANSPOSE: False, CUSPARSE_OPERATION_TRANSPOSE: True}
WORK = 40  # what every `_bufferSize` asks for, in its own unit
LARGEST_BATCH = 1 << 14  # users report that cuSOLVER refuses twice as many

made = {}  # handles and descriptions, by their pointers
seen = {}  # the ctypes arguments of the last call of each function
_pointers = itertools.count(1 << 40)  # which would not survive a trip through a C int


def view(address, shape, dtype, strides=None):
    """Strides are in elements."""
    dtype = np.dtype(dtype)
    assert address % dtype.itemsize == 0
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype)
    strides = [n * dtype.itemsize for n in strides] if strides else np.empty(shape, dtype).strides
    return np.lib.stride_tricks.as_strided(first, shape, strides)


def parse(name):
    """The letter for the dtype, if any, and the name of the stand-in."""
    name = re.fullmatch(r"cu(?:blas|solverDn|sparse)(\w+?)(?:_v2)?", name)[1]
    letter, name = re.fullmatch(r"([SDCZ](?=ge|tr|po|sy|he|or|un))?(\w+)", name).groups()
    real = {"heevd": "syevd", "ungqr": "orgqr"}.get(name.removesuffix("_bufferSize"))
    assert bool(real) == (letter in ("C", "Z")) or not (real or name.startswith(("syevd", "orgqr")))
    return letter, real + name[5:] if real else name


def value(argument):
    """What C sees. A result stays the object to store it in, and a scalar is read at once."""
    target = getattr(argument, "_obj", None)
    if not isinstance(target, ctypes.Array):
        return argument.value if target is None else target
    assert ctypes.addressof(target) % ctypes.sizeof(target) == 0
    return target[:]


class Library:
    def __init__(self, current_stream, log):
        self.current_stream, self.log = current_stream, log

    def __getattr__(self, name):
        def call(*args):
            seen[name] = [ctypes.c_void_p(x.value) if isinstance(x, ctypes.c_void_p) else x for x in args]
            values, stream = list(map(value, args)), self.current_stream()
            letter, routine = parse(name)
            if hasattr(OnHost, routine):
                getattr(OnHost, routine)(*values)
                return 0
            handle, *values = (made[x] if isinstance(x, int) and x in made else x for x in values)
            assert handle["streamId"] == stream.ptr
            if routine.endswith("_bufferSize"):
                for result in (x for x in values if hasattr(x, "value")):
                    result.value = WORK
                return 0
            assert stream.recorded is None or handle.get("workspace"), "it might allocate while a graph is recorded"
            self.log.append(name)
            routines = OnDevice(np.dtype({"D": "d", "C": "F", "Z": "D"}.get(letter, "f")))
            stream.submit(functools.partial(getattr(routines, routine), dict(handle), *values))
            return 0

        return call


def _make(result, contents):
    result.value = next(_pointers)
    made[result.value] = contents


class OnHost:
    """These take effect at once."""

    @staticmethod
    def Create(handle):
        _make(handle, {"streamId": 0})

    CreateParams = CreateGesvdjInfo = Create

    @staticmethod
    def SetStream(handle, streamId):
        made[handle] |= {"streamId": streamId or 0, "workspace": None}

    @staticmethod
    def SetMathMode(handle, mode):
        made[handle]["mode"] = mode

    @staticmethod
    def SetWorkspace(handle, workspace, workspaceSizeInBytes):
        assert workspace % 256 == 0
        made[handle]["workspace"] = workspace, workspaceSizeInBytes

    @staticmethod
    def CreateCsr(
        spMatDescr, rows, cols, nnz, csrRowOffsets, csrColInd, csrValues, csrRowOffsetsType, csrColIndType, idxBase,
        valueType,
    ):  # fmt: skip
        assert csrRowOffsetsType == csrColIndType == CUSPARSE_INDEX_64I
        assert idxBase == CUSPARSE_INDEX_BASE_ZERO
        assert 0 < nnz <= rows * cols
        assert csrRowOffsets % 16 == csrColInd % 16 == csrValues % 16 == 0
        values, columns = view(csrValues, (nnz,), DTYPES[valueType]), view(csrColInd, (nnz,), np.int64)
        _make(spMatDescr, (values, columns, view(csrRowOffsets, (rows + 1,), np.int64), (rows, cols)))

    @staticmethod
    def CreateDnVec(dnVecDescr, size, values, valueType):
        assert values % 16 == 0
        _make(dnVecDescr, view(values, (size,), DTYPES[valueType]))

    @staticmethod
    def CreateDnMat(dnMatDescr, rows, cols, ld, values, valueType, order):
        assert (order, values % 16) == (CUSPARSE_ORDER_ROW, 0)
        assert ld >= cols
        _make(dnMatDescr, view(values, (rows, cols), DTYPES[valueType], (ld, 1)))

    @staticmethod
    def DestroySpMat(descr):
        del made[descr]

    DestroyDnVec = DestroyDnMat = DestroySpMat


class OnDevice:
    """These run on the handle's stream. Dense matrices of cuBLAS and cuSOLVER are stored by columns."""

    def __init__(self, dtype):
        self.dtype = dtype

    def matrix(self, address, rows, columns, leading):
        assert leading >= rows
        return view(address, (rows, columns), self.dtype, (1, leading))

    def reals(self, address, n):
        return view(address, (n,), self.dtype.char.lower())

    def members(self, address, elements, count, dtype=None):
        """The addresses in a packed batch."""
        assert 0 < count <= LARGEST_BATCH
        return [address + n * elements * np.dtype(dtype or self.dtype).itemsize for n in range(count)]

    def work(self, address, length=WORK, dtype=None):
        assert length >= WORK
        view(address, (length,), dtype or self.dtype)[:] = 77

    def lapack(self, routine, info, a, *args, **options):
        assert routine in ("getrs", "orgqr") or np.isfinite(a).all(), "it might never end"
        name = {"syevd": "heevd", "orgqr": "ungqr"}.get(routine, routine) if self.dtype.kind == "c" else routine
        *results, status = scipy.linalg.get_lapack_funcs(name, dtype=self.dtype)(a, *args, **options)
        if info:
            view(info, (), np.int32)[()] = status
        return results

    def GemmStridedBatchedEx(
        self, handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta, C, Ctype,
        ldc, strideC, batchCount, computeType, algo,
    ):  # fmt: skip
        assert (alpha[0], beta[0], algo) == (1, 0, CUBLAS_GEMM_DEFAULT)
        assert Atype == Btype == Ctype
        assert computeType == (CUBLAS_COMPUTE_64F if Ctype == CUDA_R_64F else CUBLAS_COMPUTE_32F)
        assert handle["mode"] == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION

        def batch(address, leading, stride, rows, columns, transposed):
            assert leading >= (columns if transposed else rows)
            strides = stride, *(1, leading)[:: -1 if transposed else 1]
            return view(address, (batchCount, rows, columns), DTYPES[Ctype], strides)

        wide = np.float64 if computeType == CUBLAS_COMPUTE_64F else np.float32
        a, b = batch(A, lda, strideA, m, k, TRANSPOSED[transa]), batch(B, ldb, strideB, k, n, TRANSPOSED[transb])
        with np.errstate(all="ignore"):
            batch(C, ldc, strideC, m, n, False)[:] = a.astype(wide) @ b.astype(wide)

    def trsm(self, handle, side, uplo, trans, diag, m, n, alpha, A, lda, B, ldb):
        assert (side, diag, alpha) == (CUBLAS_SIDE_LEFT, CUBLAS_DIAG_NON_UNIT, [1, 0])
        a, b = self.matrix(A, m, m, lda), self.matrix(B, m, n, ldb)
        trsm = scipy.linalg.get_blas_funcs("trsm", dtype=self.dtype)
        b[:] = trsm(1, a, b, lower=LOWER[uplo], trans_a=TRANSPOSED[trans])

    def trsmBatched(self, handle, side, uplo, trans, diag, m, n, alpha, A, lda, B, ldb, batchCount):
        for a, b in zip(pointers(A, batchCount), pointers(B, batchCount), strict=True):
            self.trsm(handle, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb)

    def getrf(self, handle, m, n, A, lda, Workspace, devIpiv, devInfo):
        if Workspace:
            self.work(Workspace)
        a = self.matrix(A, m, n, lda)
        a[:], order = self.lapack("getrf", devInfo, a)
        view(devIpiv, order.shape, np.int32)[:] = order + 1

    def getrfBatched(self, handle, n, A, lda, P, info, batchSize):
        results = self.members(P, n, batchSize, np.int32), self.members(info, 1, batchSize, np.int32)
        for a, pivots, status in zip(pointers(A, batchSize), *results, strict=True):
            self.getrf(handle, n, n, a, lda, None, pivots, status)

    def getrs(self, handle, trans, n, nrhs, A, lda, devIpiv, B, ldb, devInfo):
        a, b, order = self.matrix(A, n, n, lda), self.matrix(B, n, nrhs, ldb), view(devIpiv, (n,), np.int32) - 1
        assert 0 <= order.min() <= order.max() < n
        (b[:],) = self.lapack("getrs", devInfo, a, order, b, trans=TRANSPOSED[trans])

    def getrsBatched(self, handle, trans, n, nrhs, Aarray, lda, devIpiv, Barray, ldb, info, batchSize):
        assert isinstance(info, ctypes.c_int), "this one is on the host"
        orders = self.members(devIpiv, n, batchSize, np.int32)
        for a, order, b in zip(pointers(Aarray, batchSize), orders, pointers(Barray, batchSize), strict=True):
            self.getrs(handle, trans, n, nrhs, a, lda, order, b, ldb, None)

    def potrf(self, handle, uplo, n, A, lda, Workspace, Lwork, devInfo):
        if Workspace:
            self.work(Workspace, Lwork)
        a = self.matrix(A, n, n, lda)
        (a[:],) = self.lapack("potrf", devInfo, a, lower=LOWER[uplo])
        (a if LOWER[uplo] else a.T)[np.triu_indices(n, 1)] = np.nan

    def potrfBatched(self, handle, uplo, n, Aarray, lda, infoArray, batchSize):
        for a, info in zip(pointers(Aarray, batchSize), self.members(infoArray, 1, batchSize, np.int32), strict=True):
            self.potrf(handle, uplo, n, a, lda, None, 0, info)

    def syevd(self, handle, jobz, uplo, n, A, lda, W, work, lwork, info):
        if work:
            self.work(work, lwork)
        a = self.matrix(A, n, n, lda)
        self.reals(W, n)[:], vectors = self.lapack("syevd", info, a, compute_v=VECTORS[jobz], lower=LOWER[uplo])
        a[:] = vectors if VECTORS[jobz] else np.nan

    def XsyevBatched(
        self, handle, params, jobz, uplo, n, dataTypeA, A, lda, dataTypeW, W, computeType, bufferOnDevice,
        workspaceInBytesOnDevice, bufferOnHost, workspaceInBytesOnHost, info, batchSize,
    ):  # fmt: skip
        self.dtype, real = np.dtype(DTYPES[dataTypeA]), DTYPES[dataTypeW]
        assert (computeType, real) == (dataTypeA, self.dtype.char.lower())
        assert n * lda * batchSize < 2**31
        self.work(bufferOnDevice, workspaceInBytesOnDevice, np.uint8)
        self.work(bufferOnHost, workspaceInBytesOnHost, np.uint8)
        results = self.members(W, n, batchSize, real), self.members(info, 1, batchSize, np.int32)
        for a, w, status in zip(self.members(A, n * lda, batchSize), *results, strict=True):
            self.syevd(handle, jobz, uplo, n, a, lda, w, None, 0, status)

    def Xgeev(
        self, handle, params, jobvl, jobvr, n, dataTypeA, A, lda, dataTypeW, W, dataTypeVL, VL, ldvl, dataTypeVR, VR,
        ldvr, computeType, bufferOnDevice, workspaceInBytesOnDevice, bufferOnHost, workspaceInBytesOnHost, info,
    ):  # fmt: skip
        assert not VECTORS[jobvl], "cuSOLVER has no left eigenvectors"
        assert dataTypeA == dataTypeW == dataTypeVL == dataTypeVR == computeType in (CUDA_C_32F, CUDA_C_64F)
        assert min(ldvl, ldvr) >= n
        self.dtype = np.dtype(DTYPES[dataTypeA])
        self.work(bufferOnDevice, workspaceInBytesOnDevice, np.uint8)
        self.work(bufferOnHost, workspaceInBytesOnHost, np.uint8)
        a = self.matrix(A, n, n, lda)
        view(W, (n,), self.dtype)[:], _, v = self.lapack("geev", info, a, compute_vl=False, compute_vr=VECTORS[jobvr])
        a[:] = np.nan
        if VECTORS[jobvr]:
            self.matrix(VR, n, n, ldvr)[:] = v

    def geqrf(self, handle, m, n, A, lda, TAU, Workspace, Lwork, devInfo):
        self.work(Workspace, Lwork)
        a = self.matrix(A, m, n, lda)
        a[:], view(TAU, (min(m, n),), self.dtype)[:], _ = self.lapack("geqrf", devInfo, a)

    def orgqr(self, handle, m, n, k, A, lda, tau, work, lwork, info):
        assert m >= n >= k
        self.work(work, lwork)
        a = self.matrix(A, m, n, lda)
        a[:], _ = self.lapack("orgqr", info, a, view(tau, (k,), self.dtype))

    def gesvd(self, handle, jobu, jobvt, m, n, A, lda, S, U, ldu, VT, ldvt, work, lwork, rwork, info):
        assert min(m, ldvt) >= n
        assert ldu >= m
        assert chr(jobu) == chr(jobvt) in "ASN"
        self.work(work, lwork)
        a, options = self.matrix(A, m, n, lda), {"compute_uv": jobu != ord("N"), "full_matrices": jobu == ord("A")}
        left, self.reals(S, n)[:], right = self.lapack("gesdd", info, a, **options)
        a[:] = np.nan
        if options["compute_uv"]:
            self.matrix(U, *left.shape, ldu)[:], self.matrix(VT, *right.shape, ldvt)[:] = left, right

    def gesvdjBatched(self, handle, jobz, m, n, A, lda, S, U, ldu, V, ldv, work, lwork, info, params, batchSize):
        assert max(m, n) <= 32
        self.work(work, lwork)
        stacks = [self.members(x, size, batchSize) for x, size in ((A, lda * n), (U, ldu * m), (V, ldv * n))]
        stacks += self.members(S, min(m, n), batchSize, self.dtype.char.lower()), self.members(info, 1, batchSize, "i")
        for a, u, v, s, status in zip(*stacks, strict=True):
            left, self.reals(s, min(m, n))[:], right = self.lapack("gesdd", status, self.matrix(a, m, n, lda))
            bases = (left, right.conj().T) if VECTORS[jobz] else (np.nan, np.nan)
            self.matrix(u, m, m, ldu)[:], self.matrix(v, n, n, ldv)[:] = bases

    def SpMV(self, handle, opA, alpha, matA, vecX, beta, vecY, computeType, alg, externalBuffer):
        assert alg in (CUSPARSE_SPMV_ALG_DEFAULT, CUSPARSE_SPMV_CSR_ALG2)
        values, columns, starts, shape = matA
        assert starts[-1] == len(values)
        assert values.dtype == vecX.dtype
        assert values.dtype == vecY.dtype or not SPARSE_TRANSPOSED[opA]
        assert vecY.dtype == DTYPES[computeType] == ("d" if values.dtype == "d" else "f")
        self.work(externalBuffer, WORK, np.uint8)
        a = scipy.sparse.csr_array((values.astype(vecY.dtype), columns, starts), shape)
        a.check_format(full_check=True)
        assert a.has_canonical_format
        product = (a.T if SPARSE_TRANSPOSED[opA] else a) @ vecX.astype(vecY.dtype)
        assert product.shape == vecY.shape
        vecY[:] = alpha[0] * product + beta[0] * vecY

    def SpMM(self, handle, opA, opB, alpha, matA, matB, beta, matC, computeType, alg, externalBuffer):
        assert alg == CUSPARSE_SPMM_ALG_DEFAULT or (alg == CUSPARSE_SPMM_CSR_ALG3 and not SPARSE_TRANSPOSED[opA])
        b = matB.T if SPARSE_TRANSPOSED[opB] else matB
        self.SpMV(handle, opA, alpha, matA, b, beta, matC, computeType, CUSPARSE_SPMV_ALG_DEFAULT, externalBuffer)


def pointers(address, count):
    assert 0 < count <= LARGEST_BATCH
    return view(address, (count,), np.int64).tolist()


def stand_in_for_libraries(patch, current_stream, log):
    patch.setattr(libraries, "load_library", lambda name: Library(current_stream, log))
