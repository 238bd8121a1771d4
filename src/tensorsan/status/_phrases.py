"""What frameworks say in words of their own: failures with no status, mere mentions, and what a line gives away."""

import re
from typing import NamedTuple


class Phrase(NamedTuple):
    """A failure that is worded with no name, number or message of the library's."""

    status: str
    """The library and the name of the nearest status."""
    pattern: str
    cues: str
    """Eight characters, in any case, of each thing that the pattern matches, with | between them."""


_OUT_OF_MEMORY = "cuda cudaErrorMemoryAllocation"
_AFTER_THREAD = r"(?:(?<=,\d\] )|(?<=,\d\d\] ))"

_ASSERTIONS = {
    r"srcIndex < srcSelectDimSize|ind >=0 && ind < ind_dim_size":
        "An index is outside an embedding's table, or outside the tensor in an index_select or a gather.",
    r"(?:t|cur_target) >= 0 && (?:t|cur_target) < n_classes":
        "A label is negative, or not below the number of classes.",
    r"idx_dim >= 0 && idx_dim < index_size": "An index of a gather, a scatter or a one_hot is out of range.",
    r"-sizes\[i\] <= index|index >= -sizes\[i\]": "An index in tensor[indices] is out of range.",
    r"input_val >= zero": "The input of binary_cross_entropy is NaN or outside 0 to 1.",
    r"target_val >= zero": "The target of binary_cross_entropy is NaN or outside 0 to 1.",
    r"probability tensor contains":
        "The probabilities to sample from hold a NaN, an Inf or a negative value; `tensorsan run` finds its origin.",
}  # fmt: skip

PHRASES = (
    Phrase(_OUT_OF_MEMORY, r"CUDA out of memory|MemoryError: Out of memory allocating", "of memor"),
    Phrase(_OUT_OF_MEMORY, r"Out of memory while trying to allocate|Allocator \(GPU_\w+\) ran out of mem", "of memor"),
    Phrase(_OUT_OF_MEMORY, r"OutOfMemoryError: Allocation on device|Error Code \d+: OutOfMemory", "outofmem"),
    Phrase(_OUT_OF_MEMORY, r"Failed to allocate memory for requested buffer", "ry for r"),
    Phrase("hip hipErrorOutOfMemory", r"HIP out of memory", "of memor"),
    # Markdown eats the backticks.
    Phrase("cuda cudaErrorAssert", rf"{_AFTER_THREAD}Assertion |Assertion `?(?:{'|'.join(_ASSERTIONS)})", "ssertion"),
    Phrase("hip hipErrorAssert", r"Device-side assertion `", "ssertion"),
    Phrase("hip hipErrorIllegalAddress", r"Memory access fault by GPU node", "ault by "),
    Phrase("cuda cudaErrorUnknown", r"CUDA unknown error", "a unknow"),
    Phrase("cuda cudaErrorNoDevice", r"No CUDA GPUs are available", "gpus are"),
    Phrase("hip hipErrorNoDevice", r"No HIP GPUs are available|Tensile host: No devices", "gpus are|ile host"),
    Phrase("cuda cudaErrorDevicesUnavailable", r"all CUDA-capable devices are busy", "-capable"),
    Phrase("cuda cudaErrorInsufficientDriver", r"no NVIDIA driver on your system", "a driver"),
    Phrase("cuda cudaErrorInsufficientDriver", r"NVIDIA driver on your system is too old", "a driver"),
    Phrase("cuda cudaErrorInitializationError", r"re-initialize CUDA in forked subprocess", "n forked"),
    Phrase("cuda cudaErrorInitializationError", r"CUDA driver initialization failed", "a driver"),
    Phrase("nvrtc NVRTC_ERROR_COMPILATION", r"cupy\.cuda\.compiler\.CompileException: ", "compileE"),
    Phrase("nvrtc NVRTC_ERROR_INVALID_OPTION", r"nvrtc: error: invalid value for -", "nvrtc: e"),
    Phrase("nvrtc NVRTC_ERROR_BUILTIN_OPERATION_FAILURE", r"nvrtc: error: failed to open \w*nvrtc-built", "nvrtc: e"),
    Phrase("cudnn CUDNN_STATUS_NOT_INITIALIZED", r"DNN library initialization failed", "dnn libr"),
    Phrase("cudnn CUDNN_STATUS_VERSION_MISMATCH", r"Loaded runtime CuDNN library: \S+ but", "dnn libr"),
    Phrase("cudnn CUDNN_STATUS_VERSION_MISMATCH", r"cuDNN version incompatibility", "on incom"),
    Phrase("cudnn CUDNN_STATUS_NOT_SUPPORTED", r"Unable to find a valid cuDNN algorithm", "id cudnn"),
    Phrase("cudnn CUDNN_STATUS_NOT_SUPPORTED", r"(?:GET|FIND) was unable to find an engine", "nd an en"),
    Phrase("cudnn CUDNN_STATUS_NOT_SUPPORTED", r"No execution plans support the graph", "ans supp"),
    Phrase("cusolver CUSOLVER_STATUS_NOT_INITIALIZED", r"cuSolver has not been initialized", "usolver "),
    Phrase("cusolver CUSOLVER_STATUS_ALLOC_FAILED", r"cuSolver allocation failed", "usolver "),
    Phrase("cusolver CUSOLVER_STATUS_INVALID_VALUE", r"cuSolver invalid value error", "usolver "),
    Phrase("cusolver CUSOLVER_STATUS_EXECUTION_FAILED", r"cuSolver execution failed", "usolver "),
    Phrase("cusolver CUSOLVER_STATUS_INTERNAL_ERROR", r"cuSolver internal error", "usolver "),
    Phrase("nccl ncclTimeout", r"caught collective operation timeout", "ght coll"),
    Phrase("nccl ncclTimeout", r"WorkNCCL\(.* before timing out", "knccl(se|knccl(op"),
    Phrase("nccl ncclInvalidUsage", r"Duplicate GPU detected ?: rank", "cate gpu"),
    Phrase("nccl ncclSystemError", r"NCCL WARN Error(?:: failed to extend| while [\w ]+ shared memory)", "ccl warn"),
    Phrase("nccl ncclRemoteError", r"NCCL WARN .{0,30}(?:closed by remote peer|Got completion )", "ccl warn"),
    Phrase("tensorrt FAILED_INITIALIZATION", r"engine plan file is (?:not |generated on an in)compat", "ine plan"),
    Phrase("tensorrt INVALID_ARGUMENT", r"getPluginCreator could not find plugin", "tor coul"),
    Phrase("rocblas rocblas_status_check_numerics_fail", r"has_NaN 1 has_zero", "as_nan 1"),
    Phrase("rocblas rocblas_status_check_numerics_fail", r"has_Inf 1 has_denorm", "as_inf 1"),
    Phrase("rocblas rocblas_status_check_numerics_fail", r"has_Inf 0 has_denorm 1", "denorm 1"),
    Phrase("rocblas rocblas_status_arch_mismatch", r"rocBLAS error: Cannot read .*TensileLibrary", "las erro"),
    # PyTorch on ROCm calls rocBLAS through hipBLAS, which renames its statuses.
    Phrase("rocblas rocblas_status_invalid_handle", r"HIPBLAS_STATUS_NOT_INITIALIZED", "s_status"),
    Phrase("rocblas rocblas_status_memory_error", r"HIPBLAS_STATUS_ALLOC_FAILED", "s_status"),
    Phrase("rocblas rocblas_status_invalid_value", r"HIPBLAS_STATUS_INVALID_VALUE", "s_status"),
    Phrase("rocblas rocblas_status_not_implemented", r"HIPBLAS_STATUS_NOT_SUPPORTED", "s_status"),
    Phrase("rocblas rocblas_status_internal_error", r"HIPBLAS_STATUS_(?:INTERNAL_ERROR|EXECUTION_FAILED)", "s_status"),
)  # fmt: skip

MENTIONS = re.compile(
    "|".join(
        (
            # Advice, a test's name, and the source lines of a traceback.
            r"\b(?:[Ii]f you (?:see|get|hit|encounter|run into)|[Tt]o (?:avoid|prevent)|[Ii]n case of) [^.,:;]{0,80}",
            r"::test\w*(?:\[[^\]]{0,200}\])?",
            r"(?<=[\w)\]] )[=!]= [\w.]+",
            r"""(?:"[^"]{0,80}"|'[^']{0,80}') (?:not )?in (?:str|repr)\(""",
            # Warnings after which the library tries another way.
            r"Allocator \(GPU_\w+\) ran out of memory(?=.*this is not a failure)",
            r"Plan failed with a cudnnException.*",
        )
    )
)
"""Words that name a failure without reporting one."""

SEQUELS = re.compile(r"Engine deserialization failed|Deserialize the cuda engine failed|DNN library initialization")
"""Lines that only sum up an earlier one, whatever their status."""

NOTES = {
    **{rf"Assertion `?(?:{condition})": note for condition, note in _ASSERTIONS.items()},
    r"Assertion `index out of bounds: ([^`]+)`":
        r"An index in compiled code breaks \1; `tensorsan run --eager --sync` finds the op.",
    r"running (\w+) node\. Name:'([^']*)'": r"ONNX Runtime was running the \1 node '\2'.",
    r"Failed to allocate memory for requested buffer": "ONNX Runtime says the same when the host's memory runs out.",
    r"WorkNCCL\((?:SeqNum=\d+, )?OpType=(\w+)": r"PyTorch's watchdog gave up waiting for \1.",
    r"Unable to find a valid cuDNN algorithm|was unable to find an engine":
        "PyTorch says the same when there is no memory for a workspace, or two versions of cuDNN are mixed.",
    r"cuGetErrorName failed": "JAX could not load the driver at all: there is no GPU here, or none was passed in.",
    r"engine plan file is|Serialization assertion (?:\w*[vV]ersion|plan->header)":
        "The engine must be built again, by the version of TensorRT and on the kind of GPU that will run it.",
    r"could not find plugin:? (\w+)":
        r"No plugin \1 is registered: load its library, or call init_libnvinfer_plugins, first.",
    r"Cannot read .*TensileLibrary": "rocBLAS has no kernels for this GPU's architecture, or their files are missing.",
    r"(HIPBLAS_STATUS_\w+)": r"hipBLAS gave \1, which is listed as rocBLAS's nearest status.",
    r"name:\s*(\w+) :- Input :\s*has_NaN (?:1|.*has_Inf 1)": r"\1 was given a NaN or an Inf.",
    r"name:\s*(\w+) :- Output :\s*has_NaN (?:1|.*has_Inf 1)": r"\1 returned a NaN or an Inf.",
    r"name:\s*(\w+) :- \w+ :\s*has_NaN 0.*has_Inf 0": r"\1 met subnormals, but no NaN or Inf.",
}  # fmt: skip
