#pragma once

// The C interface, for C99 and later. It mirrors the C++ one, whose headers state each rule in full.
//
// - A function that can fail returns a status, and garfish_last_error() then gives the cause.
// - Results go through the last parameter. After a failure, a handle there is null.
// - No pointer may be null unless its description says so. Destroying a null handle does nothing.
// - Start every struct from zeros, as an initializer does. Zero is the default of each member that a later
//   version adds.

// NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C, even when C++ includes it.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "garfish/export.h"

#ifdef __cplusplus
extern "C" {
#endif

// Status and messages

typedef int32_t garfish_status;
enum {
  GARFISH_OK = 0,
  GARFISH_ERROR_INVALID_ARGUMENT = 1,  ///< The call contradicts its documentation.
  GARFISH_ERROR_UNSUPPORTED = 2,       ///< Valid input that this version cannot handle.
  GARFISH_ERROR_UNAVAILABLE = 3,       ///< A device or library is missing from this machine or this build.
  GARFISH_ERROR_OUT_OF_MEMORY = 4,
  GARFISH_ERROR_IO = 5,             ///< A file could not be read or written.
  GARFISH_ERROR_INVALID_FILE = 6,   ///< A file's contents are damaged or contradictory.
  GARFISH_ERROR_DEVICE = 7,         ///< CUDA or cuBLASLt reported a failure.
  GARFISH_ERROR_INTERNAL = 8,       ///< A defect in Garfish.
  GARFISH_ERROR_COMMUNICATION = 9,  ///< Another rank did not answer in time, or made a different call.
  GARFISH_ERROR_INTERRUPTED = 10,   ///< The check that C++'s set_interrupt_check took has ended a wait.
};

/// One line that names the cause of this thread's latest failure, or "". Its next failure overwrites it.
GARFISH_API const char* garfish_last_error(void);

typedef void (*garfish_warning_handler)(const char* message, void* context);
/// Routes warnings to `handler`, which any thread may call. With a null one they are dropped.
GARFISH_API garfish_status garfish_set_warning_handler(garfish_warning_handler handler, void* context);

/// "MAJOR.MINOR.PATCH".
GARFISH_API const char* garfish_version(void);

// Devices and memory

enum { GARFISH_DEVICE_CPU = 0, GARFISH_DEVICE_CUDA = 1 };
typedef struct garfish_device {
  int32_t type;
  int32_t index;  ///< CUDA's number for the GPU; 0 for the CPU.
} garfish_device;

/// The same type as `cudaStream_t`, so null is the default stream. The CPU ignores it.
typedef struct CUstream_st* garfish_stream;

/// The first usable GPU, or else the CPU.
GARFISH_API garfish_status garfish_preferred_device(garfish_device* device);
/// Sets how many threads CPU work uses, the caller included. 0, the default, is one per available core.
GARFISH_API garfish_status garfish_set_cpu_threads(int32_t count);
/// Copies `size` bytes after the work already on `stream`, and waits for the copy.
GARFISH_API garfish_status garfish_copy(void* to, garfish_device to_device, const void* from,
                                        garfish_device from_device, size_t size, garfish_stream stream);
/// Waits for the work on `stream`, and fails if any of it did.
GARFISH_API garfish_status garfish_synchronize(garfish_device device, garfish_stream stream);

/// Uninitialized memory on a device, aligned to 256 bytes. Memory from elsewhere serves just as well.
typedef struct garfish_buffer garfish_buffer;
GARFISH_API garfish_status garfish_buffer_create(size_t size, garfish_device device, garfish_buffer** buffer);
/// Null for a null or empty buffer.
GARFISH_API void* garfish_buffer_data(const garfish_buffer* buffer);
/// 0 for a null buffer.
GARFISH_API size_t garfish_buffer_size(const garfish_buffer* buffer);
GARFISH_API void garfish_buffer_destroy(garfish_buffer* buffer);

// Matrices

/// Two 4-bit elements share a byte, the one with the even index in the low half.
typedef int32_t garfish_dtype;
enum {
  GARFISH_DTYPE_F32 = 0,
  GARFISH_DTYPE_F16 = 1,
  GARFISH_DTYPE_BF16 = 2,
  GARFISH_DTYPE_UINT8 = 3,
  GARFISH_DTYPE_INT8 = 4,
  GARFISH_DTYPE_UINT4 = 5,
  GARFISH_DTYPE_INT4 = 6,
  GARFISH_DTYPE_E4M3 = 7,
  GARFISH_DTYPE_E2M1 = 8,
  GARFISH_DTYPE_E8M0 = 9,
  GARFISH_DTYPE_INT32 = 10,
  GARFISH_DTYPE_INT64 = 11,  ///< Only for the ids of experts.
};

/// A view of a matrix in someone else's memory. Strides count elements and are never negative.
typedef struct garfish_matrix {
  void* data;  ///< Written only where the matrix is a function's output.
  garfish_dtype dtype;
  garfish_device device;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
} garfish_matrix;

/// Views a contiguous row-major matrix.
GARFISH_API garfish_matrix garfish_matrix_of(const void* data, garfish_dtype dtype, int64_t rows,
                                             int64_t columns, garfish_device device);
/// Copies between matrices of f32, f16 or bf16 with one shape on one device, in stream order.
GARFISH_API garfish_status garfish_convert(const garfish_matrix* from, const garfish_matrix* to,
                                           garfish_stream stream);

// Weights

enum {
  GARFISH_WEIGHT_INT4 = 0,
  GARFISH_WEIGHT_INT8 = 1,
  GARFISH_WEIGHT_F32 = 2,  ///< This and the next three are dense, and have no groups, scales or zeros.
  GARFISH_WEIGHT_F16 = 3,
  GARFISH_WEIGHT_BF16 = 4,
  GARFISH_WEIGHT_TF32 = 5,   ///< f32, where a product may keep only 11 bits of each weight and activation.
  GARFISH_WEIGHT_FP8 = 6,    ///< e4m3, in groups of 128 or more.
  GARFISH_WEIGHT_NVFP4 = 7,  ///< e2m1 in groups of 16, with e4m3 scales.
  GARFISH_WEIGHT_MXFP4 = 8,  ///< e2m1 in groups of 32, with e8m0 scales.
  /// int4 beside FP8 activations, where a product may round each scaled weight to e4m3, and keep only 14 bits
  /// of its sums.
  GARFISH_WEIGHT_INT4_FAST = 9,
};
enum { GARFISH_ZERO_SYMMETRIC = 0, GARFISH_ZERO_POINT = 1, GARFISH_ZERO_OFFSET = 2 };
enum { GARFISH_GROUP_WHOLE_ROW = 0, GARFISH_GROUP_ALL_OUTPUTS = -1 };
/// What activations are rounded to. FP8 goes with int4 and fp8 weights, and NVFP4 with nvfp4 ones.
enum {
  GARFISH_ROUNDING_NONE = 0,
  GARFISH_ROUNDING_FP8_STATIC = 1,     ///< With the weights' `input_scale`.
  GARFISH_ROUNDING_FP8_PER_TOKEN = 2,  ///< With a scale from each row's largest magnitude.
  GARFISH_ROUNDING_FP8_PER_GROUP = 3,  ///< The same for each 128 inputs of a row.
  GARFISH_ROUNDING_NVFP4 = 4,          ///< With an e4m3 scale for each 16 inputs, times the `input_scale`.
  GARFISH_ROUNDING_FP8_PER_GROUP_POW2 = 5,  ///< Per group, with scales rounded up to powers of two.
};

/// What a layer's numbers mean.
typedef struct garfish_scheme {
  int32_t weight_type;
  int32_t group_size;  ///< 16, 32, 64, 128, 256 or GARFISH_GROUP_WHOLE_ROW.
  int32_t zero_kind;
  int32_t input_rounding;
  /// Consecutive FP8 outputs that share their scales, or GARFISH_GROUP_ALL_OUTPUTS. 0 is the default, 1.
  int32_t group_outputs;
} garfish_scheme;

typedef int32_t garfish_activation;
enum {
  GARFISH_ACTIVATION_NONE = 0,
  GARFISH_ACTIVATION_SILU = 1,
  GARFISH_ACTIVATION_GELU = 2,       ///< With the error function.
  GARFISH_ACTIVATION_GELU_TANH = 3,  ///< Its approximation with tanh.
  GARFISH_ACTIVATION_RELU = 4,
  GARFISH_ACTIVATION_RELU2 = 5,  ///< The square of ReLU.
};

/// A gated layer gives activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset).
typedef struct garfish_gate {
  garfish_activation activation;
  float limit;  ///< 0 is the default, no limit.
  float slope;  ///< SiLU is g * sigmoid(slope * g). 0 is the default, 1.
  float up_offset;
} garfish_gate;

/// A layer with N outputs, K inputs and G groups a row. A part is absent when its `data` is null.
typedef struct garfish_weights_parts {
  garfish_scheme scheme;
  garfish_matrix codes;          ///< [N,K]: codes of the scheme's type, or dense weights.
  garfish_matrix scales;         ///< [ceil(N / group_outputs),G], unless dense.
  garfish_matrix zeros;          ///< [N,G], unless symmetric: 8-bit points, or offsets of the scales' type.
  garfish_matrix pre_scale;      ///< [1,K], optional.
  garfish_matrix bias;           ///< [1,N], optional. Beside dense weights it has their type.
  garfish_matrix channel_scale;  ///< [1,N], optional. A column stride of 0 makes it a global scale.
  garfish_matrix input_order;    ///< [1,P] of int32, optional: inputs as they form groups. -1 pads.
  float input_scale;             ///< Positive, where the rounding of the input uses it.
  bool has_gate;  ///< The first half of the outputs are the gate's, the second the up projection's.
  garfish_gate gate;
} garfish_weights_parts;

/// One layer on one device.
typedef struct garfish_weights garfish_weights;
/// Checks the parts and views them. Their memory stays the caller's, and must outlive the handle.
GARFISH_API garfish_status garfish_weights_create(const garfish_weights_parts* parts,
                                                  garfish_weights** weights);
/// Views of the parts, valid while the handle is.
GARFISH_API garfish_status garfish_weights_get_parts(const garfish_weights* weights,
                                                     garfish_weights_parts* parts);
/// These weights on `device`: the same memory if they are there already, and otherwise a finished copy.
GARFISH_API garfish_status garfish_weights_to(const garfish_weights* weights, garfish_device device,
                                              garfish_stream stream, garfish_weights** result);
GARFISH_API void garfish_weights_destroy(garfish_weights* weights);

typedef int32_t garfish_axis;
enum { GARFISH_AXIS_OUTPUTS = 0, GARFISH_AXIS_INPUTS = 1 };

/// The part of a layer from `begin` to before `end`, which views the same memory where it can. Along the
/// inputs, only a part that begins at 0 has the bias.
GARFISH_API garfish_status garfish_weights_slice(const garfish_weights* weights, garfish_axis axis,
                                                 int64_t begin, int64_t end, garfish_stream stream,
                                                 garfish_weights** part);
/// A copy of layers that take the same x, as one layer with their outputs side by side.
GARFISH_API garfish_status garfish_weights_fuse(const garfish_weights* const* layers, size_t count,
                                                garfish_stream stream, garfish_weights** fused);
/// Whether garfish_weights_fuse takes these layers.
GARFISH_API garfish_status garfish_weights_can_fuse(const garfish_weights* const* layers, size_t count,
                                                    garfish_stream stream, bool* can_fuse);
/// A copy of an MLP's gate and up projections as one gated layer. A null `formula` is SwiGLU.
GARFISH_API garfish_status garfish_weights_gated(const garfish_weights* gate, const garfish_weights* up,
                                                 const garfish_gate* formula, garfish_stream stream,
                                                 garfish_weights** gated);

/// How the quantizer chooses each group's range.
typedef int32_t garfish_method;
enum {
  GARFISH_METHOD_ABSMAX = 0,  ///< The largest magnitude. Symmetric schemes only.
  GARFISH_METHOD_MINMAX = 1,  ///< The least and the greatest value. Schemes with zeros only.
  GARFISH_METHOD_SEARCH = 2,  ///< The range with the least squared error. Any scheme.
};

/// Quantizes `dense`, [N,K] of f32, f16 or bf16, on the device where it is, and waits for the result.
GARFISH_API garfish_status garfish_quantize(const garfish_matrix* dense, const garfish_scheme* scheme,
                                            garfish_method method, garfish_stream stream,
                                            garfish_weights** weights);
/// Writes the weights' values to `dense`, [N,K] of f32, f16 or bf16 on their device, in stream order.
GARFISH_API garfish_status garfish_dequantize(const garfish_weights* weights, const garfish_matrix* dense,
                                              garfish_stream stream);

// The weights of experts

/// An MLP that takes H inputs to I and back. Where a function fills one, the caller destroys both handles.
typedef struct garfish_expert {
  garfish_weights* up;    ///< [2I,H] with a gate, or else [I,H].
  garfish_weights* down;  ///< [H,I]
} garfish_expert;

enum { GARFISH_MAX_EXPERTS = 1024, GARFISH_MAX_TOP_K = 16 };

/// Which experts a layer holds, and how it mixes them.
typedef struct garfish_mixture {
  int32_t experts;                ///< The number in this layer.
  int32_t top_k;                  ///< Routes of each token.
  garfish_activation activation;  ///< Follows the up projection of experts that have no gate.
  bool weights_on_input;          ///< A route's weight multiplies the expert's input, as in Llama 4.
  int32_t first_expert;           ///< The id of this layer's first expert, where other ranks hold the rest.
  int32_t all_experts;            ///< Of all ranks together, or 0 if this layer has them all.
} garfish_mixture;

/// Puts two new handles in `expert`, and returns false if it fails. Garfish destroys the handles in either
/// case.
typedef bool (*garfish_expert_reader)(int32_t index, garfish_expert* expert, void* context);

/// The experts of one layer. All have the schemes, shapes and parts of the first.
typedef struct garfish_expert_weights garfish_expert_weights;
/// Holds as many `experts` as the mixture has. It may outlive their handles, but not memory that they view.
GARFISH_API garfish_status garfish_expert_weights_create(const garfish_mixture* mixture,
                                                         const garfish_expert* experts,
                                                         garfish_expert_weights** weights);
/// Calls `reader` whenever an expert is needed, so that no more than that need be in memory. `context` must
/// outlive the handle and its shards.
GARFISH_API garfish_status garfish_expert_weights_create_from_reader(const garfish_mixture* mixture,
                                                                     garfish_expert_reader reader,
                                                                     void* context,
                                                                     garfish_expert_weights** weights);
GARFISH_API garfish_status garfish_expert_weights_get_mixture(const garfish_expert_weights* weights,
                                                              garfish_mixture* mixture);
/// Indices start at 0 on every rank.
GARFISH_API garfish_status garfish_expert_weights_read(const garfish_expert_weights* weights, int32_t index,
                                                       garfish_expert* expert);
GARFISH_API void garfish_expert_weights_destroy(garfish_expert_weights* weights);

typedef int32_t garfish_expert_axis;
enum {
  GARFISH_EXPERT_AXIS_EXPERTS = 0,       ///< Each rank holds some experts whole.
  GARFISH_EXPERT_AXIS_INTERMEDIATE = 1,  ///< Each holds its part of every expert's I.
};

/// One rank's share. The ranks take the same x and routing, and their outputs add up.
GARFISH_API garfish_status garfish_expert_weights_shard(const garfish_expert_weights* weights,
                                                        garfish_expert_axis axis, int32_t rank, int32_t ranks,
                                                        garfish_expert_weights** shard);

// Checkpoints

typedef struct garfish_checkpoint_options {
  bool weight_only;  ///< Keeps activations in 16 bits, however the checkpoint asks for them to be rounded.
  bool fast_w4a8;    ///< Gives w4a8 linear layers the less exact `GARFISH_WEIGHT_INT4_FAST`.
} garfish_checkpoint_options;

/// A Hugging Face model on disk, quantized or dense. Any number of threads may use one at once.
typedef struct garfish_checkpoint garfish_checkpoint;
/// Takes the model's folder, or its safetensors file. Checks the config against every layer's tensors, and
/// reads no weights. `options` may be null.
GARFISH_API garfish_status garfish_checkpoint_open(const char* path,
                                                   const garfish_checkpoint_options* options,
                                                   garfish_checkpoint** checkpoint);
/// How many quantized layers it has.
GARFISH_API garfish_status garfish_checkpoint_layer_count(const garfish_checkpoint* checkpoint,
                                                          size_t* count);
/// A name such as "model.layers.0.mlp.down_proj", valid while the handle is.
GARFISH_API garfish_status garfish_checkpoint_layer_name(const garfish_checkpoint* checkpoint, size_t index,
                                                         const char** name);
/// One layer, on the host. The weights may outlive the checkpoint's handle.
GARFISH_API garfish_status garfish_checkpoint_weights(const garfish_checkpoint* checkpoint, const char* name,
                                                      garfish_weights** weights);
/// The same three for its modules of experts, quantized or dense, such as "model.layers.0.mlp.experts". Each
/// expert is read when it is needed.
GARFISH_API garfish_status garfish_checkpoint_expert_layer_count(const garfish_checkpoint* checkpoint,
                                                                 size_t* count);
GARFISH_API garfish_status garfish_checkpoint_expert_layer_name(const garfish_checkpoint* checkpoint,
                                                                size_t index, const char** name);
GARFISH_API garfish_status garfish_checkpoint_experts(const garfish_checkpoint* checkpoint, const char* name,
                                                      garfish_expert_weights** weights);
GARFISH_API void garfish_checkpoint_destroy(garfish_checkpoint* checkpoint);

// Packing

/// All that decides the size and arrangement of a layer's packed buffer.
typedef struct garfish_layer_spec {
  garfish_scheme scheme;
  int64_t outputs;
  int64_t inputs;
  garfish_dtype activation_dtype;  ///< Of y and unrounded x: f16 or bf16, or the type of dense weights.
  garfish_dtype scale_dtype;
  bool has_pre_scale;
  bool has_bias;
  bool has_channel_scale;
  garfish_dtype pre_scale_dtype;
  int64_t order_length;  ///< Of the input order, or 0.
  bool has_gate;         ///< y then has N/2 columns.
  garfish_gate gate;
} garfish_layer_spec;

GARFISH_API garfish_status garfish_layer_spec_of(const garfish_weights* weights,
                                                 garfish_dtype activation_dtype, garfish_layer_spec* spec);
GARFISH_API garfish_status garfish_packed_size(const garfish_layer_spec* spec, size_t* size);
/// Packs `weights` into memory on `device` that is aligned to 16 bytes. If the weights are on that device
/// too, this only enqueues work and can be captured in a graph; otherwise it copies them there and waits.
GARFISH_API garfish_status garfish_pack(const garfish_weights* weights, garfish_dtype activation_dtype,
                                        void* packed, size_t packed_size, garfish_device device,
                                        garfish_stream stream);

// The tuning cache

/// The tactics that garfish_tune has found. A bad cache costs a warning, and never an error.
typedef struct garfish_cache garfish_cache;
/// Reads a file, which need not exist, and which tuning adds to. With a null `file` it starts empty and has
/// none.
GARFISH_API garfish_status garfish_cache_open(const char* file, garfish_cache** cache);
/// Holds what garfish_cache_to_bytes gave, and has no file.
GARFISH_API garfish_status garfish_cache_from_bytes(const void* bytes, size_t size, garfish_cache** cache);
/// Puts the entries in a new buffer on the host. A null `cache` is the user's.
GARFISH_API garfish_status garfish_cache_to_bytes(const garfish_cache* cache, garfish_buffer** bytes);
GARFISH_API void garfish_cache_destroy(garfish_cache* cache);

// Norms

/// RMSNorm of each row: x / sqrt(mean(x * x) + epsilon) * (weight + weight_offset).
typedef struct garfish_norm {
  garfish_matrix weight;  ///< [1,K] of f32, f16 or bf16.
  float epsilon;
  float weight_offset;  ///< 1 for Gemma.
} garfish_norm;

/// Gives y the norm of x, in stream order. `residual` and `sum` may both be null. Otherwise `sum` gets
/// x + residual, and y the norm of that.
GARFISH_API garfish_status garfish_rms_norm(const garfish_matrix* x, const garfish_norm* norm,
                                            const garfish_matrix* y, garfish_stream stream,
                                            const garfish_matrix* residual, const garfish_matrix* sum);

// Layers

typedef struct garfish_linear_options {
  bool no_dependent_launch;      ///< From Hopper on, makes a call wait for the kernel before it.
  bool portable;                 ///< Uses the code that serves any GPU or CPU.
  bool batch_invariant;          ///< Gives a row the same bits in a batch of any size, at any place in it.
  size_t cublas_workspace_size;  ///< For cuBLASLt, in a dense or fp8 layer. 0 is the default, 32 MiB.
  const garfish_cache* cache;    ///< Null is the user's. It is only needed during the call that takes it.
} garfish_linear_options;

typedef struct garfish_forward_options {
  float alpha;                ///< Multiplies the product, but not the bias. It needs `has_alpha`.
  bool has_alpha;             ///< Without it, alpha is 1.
  bool swizzled_scales;       ///< NVFP4's `input_scales` lie in tiles of 128 rows by 4 columns.
  const float* device_alpha;  ///< Unless null, takes the place of `alpha`. It is on the layer's device.
  const garfish_matrix* input_scales;  ///< Of an x that is e4m3 or e2m1, or null.

  // Each of these pointers may be null.
  const garfish_norm* norm;              ///< The layer multiplies the norm of x.
  const garfish_matrix* input_residual;  ///< Added to x before `norm`. It needs that and `input_sum`.
  const garfish_matrix* input_sum;       ///< Gets x + `input_residual`, and may be either of them.
  garfish_activation activation;         ///< Applied to each output of a layer that has no gate.
  bool ungated;                          ///< A gated layer leaves its gate out, and y is [M,N].
  const garfish_matrix* residual;        ///< Added to y last. It may be y itself.
  const garfish_norm* next_norm;         ///< Gives `normed` the norm of y.
  const garfish_matrix* normed;
} garfish_forward_options;

/// A layer packed for one device. Any number of threads may use a handle at once where it is const.
typedef struct garfish_linear garfish_linear;

/// Packs `weights`, from any device, into memory of its own, and waits for that. `options` may be null.
GARFISH_API garfish_status garfish_linear_create(const garfish_weights* weights,
                                                 garfish_dtype activation_dtype, garfish_device device,
                                                 const garfish_linear_options* options,
                                                 garfish_linear** layer);
/// A layer over a buffer of the caller's, which garfish_pack fills before or after this call. The layer is
/// not settled: it reads the buffer in stream order. `options` may be null.
GARFISH_API garfish_status garfish_linear_create_over(const garfish_layer_spec* spec, const void* packed,
                                                      size_t packed_size, garfish_device device,
                                                      const garfish_linear_options* options,
                                                      garfish_linear** layer);
/// Another handle to the same packed buffer, which can be rebound, settled and destroyed by itself.
GARFISH_API garfish_status garfish_linear_clone(const garfish_linear* layer, garfish_linear** clone);
GARFISH_API void garfish_linear_destroy(garfish_linear* layer);

/// Points the layer at another buffer packed for the same spec, and unsettles it. Allocates nothing. A layer
/// with memory of its own lets go of it.
GARFISH_API garfish_status garfish_linear_rebind(garfish_linear* layer, const void* packed,
                                                 size_t packed_size);
/// Promises that packing has finished and will not be repeated while the layer is in use. A settled layer
/// loads weights while the kernel before it is still running. Allocates nothing.
GARFISH_API garfish_status garfish_linear_settle(garfish_linear* layer);

/// Bytes of workspace that are enough for every call with up to `max_tokens` rows.
GARFISH_API garfish_status garfish_linear_workspace_size(const garfish_linear* layer, int64_t max_tokens,
                                                         size_t* size);
/// Computes y = alpha * (x * pre_scale) * transpose(W) + bias, in stream order, for x [M,K] and y [M,N].
/// A gated layer's y is [M,N/2]. y has the activation type, or is f32.
/// The workspace may hold anything, serves one stream at a time, and may be null where none is needed.
/// With null `options`, alpha is 1. Garfish itself allocates nothing and waits for nothing; cuBLASLt may,
/// where a tactic uses it.
GARFISH_API garfish_status garfish_linear_forward(const garfish_linear* layer, const garfish_matrix* x,
                                                  const garfish_matrix* y, void* workspace,
                                                  size_t workspace_size, garfish_stream stream,
                                                  const garfish_forward_options* options);

GARFISH_API garfish_status garfish_linear_get_spec(const garfish_linear* layer, garfish_layer_spec* spec);
/// Unpacks the weights on the layer's device, without loss, and waits.
GARFISH_API garfish_status garfish_linear_weights(const garfish_linear* layer, garfish_stream stream,
                                                  garfish_weights** weights);

// Layers of experts. A function with no comment is as its namesake for a linear layer.

typedef struct garfish_experts_spec {
  garfish_mixture mixture;
  garfish_layer_spec up;
  garfish_layer_spec down;
} garfish_experts_spec;

/// Reads the first expert.
GARFISH_API garfish_status garfish_experts_spec_of(const garfish_expert_weights* weights,
                                                   garfish_dtype activation_dtype,
                                                   garfish_experts_spec* spec);
/// Of all experts. They have one size, and lie in the buffer in order, with no gaps.
GARFISH_API garfish_status garfish_experts_packed_size(const garfish_experts_spec* spec, size_t* size);
/// Packs the expert with this index into its place in `packed`, the buffer of the whole layer, as
/// garfish_pack does. An expert that is not as the spec says is refused.
GARFISH_API garfish_status garfish_pack_expert(const garfish_expert* expert, const garfish_experts_spec* spec,
                                               int32_t index, void* packed, size_t packed_size,
                                               garfish_device device, garfish_stream stream);

/// What a router has chosen for each of M tokens. Both are [M,top_k] on the layer's device.
typedef struct garfish_routing {
  garfish_matrix ids;      ///< Of int32 or int64. One that is not among the layer's experts adds nothing.
  garfish_matrix weights;  ///< Of f32, f16 or bf16.
} garfish_routing;

/// Each is as in garfish_forward_options, and may be null.
typedef struct garfish_experts_forward_options {
  const garfish_matrix* residual;
  const garfish_norm* next_norm;
  const garfish_matrix* normed;
} garfish_experts_forward_options;

/// A mixture of experts packed for one device. Any number of threads may use a handle at once where it is
/// const.
typedef struct garfish_experts garfish_experts;

GARFISH_API garfish_status garfish_experts_create(const garfish_expert_weights* weights,
                                                  garfish_dtype activation_dtype, garfish_device device,
                                                  const garfish_linear_options* options,
                                                  garfish_experts** layer);
GARFISH_API garfish_status garfish_experts_create_over(const garfish_experts_spec* spec, const void* packed,
                                                       size_t packed_size, garfish_device device,
                                                       const garfish_linear_options* options,
                                                       garfish_experts** layer);
GARFISH_API garfish_status garfish_experts_clone(const garfish_experts* layer, garfish_experts** clone);
GARFISH_API void garfish_experts_destroy(garfish_experts* layer);
GARFISH_API garfish_status garfish_experts_rebind(garfish_experts* layer, const void* packed,
                                                  size_t packed_size);

GARFISH_API garfish_status garfish_experts_workspace_size(const garfish_experts* layer, int64_t max_tokens,
                                                          size_t* size);
/// Gives each row of y [M,H] the weighted sum of its token's experts, applied to its row of x [M,H], in
/// stream order. y has the activation type or is f32, and may be x. The host never reads the routing, so a
/// captured call serves any. `options` may be null.
GARFISH_API garfish_status garfish_experts_forward(const garfish_experts* layer, const garfish_matrix* x,
                                                   const garfish_routing* routing, const garfish_matrix* y,
                                                   void* workspace, size_t workspace_size,
                                                   garfish_stream stream,
                                                   const garfish_experts_forward_options* options);

GARFISH_API garfish_status garfish_experts_get_spec(const garfish_experts* layer, garfish_experts_spec* spec);
/// Unpacks one expert on the layer's device, without loss, and waits.
GARFISH_API garfish_status garfish_experts_expert(const garfish_experts* layer, int32_t index,
                                                  garfish_stream stream, garfish_expert* expert);

// Routers

typedef int32_t garfish_scoring;
enum { GARFISH_SCORING_SOFTMAX = 0, GARFISH_SCORING_SIGMOID = 1 };

typedef struct garfish_router_options {
  garfish_scoring scoring;
  bool renormalize;  ///< Divides a token's chosen scores by their sum.
  float scale;       ///< Multiplies the weights last. 0 is the default, 1.
  /// [1,E] of floats, or null. It is added to the scores for the choice, but not for the weights.
  const garfish_matrix* choice_bias;
} garfish_router_options;

/// Gives each token the k experts with the highest scores of its `logits` [M,E], the highest first, and those
/// scores as their weights, in stream order. It writes `routing`'s [M,k] of int32 and of f32. `options` may
/// be null.
GARFISH_API garfish_status garfish_choose_experts(const garfish_matrix* logits,
                                                  const garfish_routing* routing, garfish_stream stream,
                                                  const garfish_router_options* options);

// Tuning

/// Called before each range of token counts is timed. Returning false stops the tuning, and keeps what is
/// done.
typedef bool (*garfish_tune_progress)(int64_t tokens, size_t done, size_t total, void* context);

typedef struct garfish_tune_options {
  int64_t max_tokens;              ///< At most 65536. 0 is the default, 8192.
  double budget_seconds;           ///< 0 is the default, 5.
  garfish_tune_progress progress;  ///< May be null.
  void* context;
  bool retune;            ///< Times again the ranges that the cache already has.
  const int64_t* tokens;  ///< Unless there are none, only the ranges that hold these are tuned.
  size_t token_count;
} garfish_tune_options;

/// Times the tactics of such a layer, and adds the fastest to the cache of `layer_options`, for layers made
/// afterwards with those options. `complete` says whether every range was reached. The last three may be
/// null.
GARFISH_API garfish_status garfish_tune(const garfish_layer_spec* spec, garfish_device device,
                                        const garfish_linear_options* layer_options,
                                        const garfish_tune_options* options, bool* complete);
/// Whether the tuning cache had a result for the range that holds this many rows.
GARFISH_API garfish_status garfish_linear_is_tuned(const garfish_linear* layer, int64_t tokens,
                                                   bool* is_tuned);

/// The same two for experts.
GARFISH_API garfish_status garfish_tune_experts(const garfish_experts_spec* spec, garfish_device device,
                                                const garfish_linear_options* layer_options,
                                                const garfish_tune_options* options, bool* complete);
GARFISH_API garfish_status garfish_experts_is_tuned(const garfish_experts* layer, int64_t tokens,
                                                    bool* is_tuned);

// Tensor parallelism

/// Fills `all` with the `size` bytes of every rank's `own`, in the order of the ranks. It returns false if it
/// fails, as it should if it takes longer than the time-out.
typedef bool (*garfish_all_gather)(const void* own, size_t size, void* all, double timeout_seconds,
                                   void* context);

/// The ranks that share a layer, as one of them sees it.
typedef struct garfish_group garfish_group;
/// `context` must outlive the group's communicators. With one rank, `all_gather` may be null.
GARFISH_API garfish_status garfish_group_create(int32_t rank, int32_t ranks, garfish_all_gather all_gather,
                                                void* context, garfish_group** group);
/// Ranks that meet through files in a folder that other users cannot write to. It is made if need be.
GARFISH_API garfish_status garfish_group_create_in_directory(const char* folder, int32_t rank, int32_t ranks,
                                                             garfish_group** group);
GARFISH_API void garfish_group_destroy(garfish_group* group);

typedef int32_t garfish_transport;
enum {
  GARFISH_TRANSPORT_NONE = 0,        ///< There is one rank.
  GARFISH_TRANSPORT_ALL_GATHER = 1,  ///< CPU ranks use their group's.
  GARFISH_TRANSPORT_PEER_MEMORY = 2,
  GARFISH_TRANSPORT_MULTICAST = 3,
  GARFISH_TRANSPORT_NCCL = 4,
};

/// Memory of each rank that is bound to one multicast object. There is none if both addresses are null.
typedef struct garfish_multicast_window {
  void* local;      ///< This rank's memory, aligned to 16 bytes.
  void* multicast;  ///< The address that stands for that of all ranks.
  size_t size;
} garfish_multicast_window;

typedef struct garfish_communicator_options {
  double timeout_seconds;        ///< How long a call waits for another rank. 0 is the default, 60.
  double setup_timeout_seconds;  ///< The same for each step of the set-up. 0 is the default, 300.
  int32_t multiprocessors;       ///< How many this rank can count on. 0 is all of the current CUDA context's.
  bool no_peer_memory;           ///< If any rank sets this, GPUs use NCCL.
  bool has_one_shot_tokens;
  int64_t one_shot_tokens;  ///< Over peer memory, calls with more rows take two shots.
  garfish_multicast_window multicast;
} garfish_communicator_options;

/// Sums matrices over ranks. Every rank makes the same calls in the same order, and a rank's calls must not
/// overlap. Finish them before the handle is destroyed.
typedef struct garfish_communicator garfish_communicator;
/// Every rank calls this, with the same limits on the rows and columns of a result. The communicator may
/// outlive the group's handle. `options` may be null.
GARFISH_API garfish_status garfish_communicator_create(const garfish_group* group, garfish_device device,
                                                       int64_t max_tokens, int64_t max_outputs,
                                                       const garfish_communicator_options* options,
                                                       garfish_communicator** communicator);
GARFISH_API void garfish_communicator_destroy(garfish_communicator* communicator);

/// garfish_linear_forward, but y gets the sum of all ranks' results. Only rank 0's layer may have a bias.
/// Every rank passes its copy of a residual, which is added once, to the sum.
GARFISH_API garfish_status garfish_communicator_forward(const garfish_communicator* communicator,
                                                        const garfish_linear* layer, const garfish_matrix* x,
                                                        const garfish_matrix* y, void* workspace,
                                                        size_t workspace_size, garfish_stream stream,
                                                        const garfish_forward_options* options);
/// The same for shards of experts, along either axis. Every rank passes the same x and routing.
GARFISH_API garfish_status garfish_communicator_forward_experts(
    const garfish_communicator* communicator, const garfish_experts* layer, const garfish_matrix* x,
    const garfish_routing* routing, const garfish_matrix* y, void* workspace, size_t workspace_size,
    garfish_stream stream, const garfish_experts_forward_options* options);
/// Gives y the sum of all ranks' x, in stream order. They hold f16 or bf16, and may be the same view.
GARFISH_API garfish_status garfish_communicator_all_reduce(const garfish_communicator* communicator,
                                                           const garfish_matrix* x, const garfish_matrix* y,
                                                           garfish_stream stream);
/// Fails if a call that has run met a time-out, or ranks that disagree. It does not wait.
GARFISH_API garfish_status garfish_communicator_check(const garfish_communicator* communicator);
/// `description`, unless it is null, gets the transport in words, which are valid while the handle is.
GARFISH_API garfish_status garfish_communicator_get_transport(const garfish_communicator* communicator,
                                                              garfish_transport* transport,
                                                              const char** description);

#ifdef __cplusplus
}
#endif

// NOLINTEND(modernize-*, readability-identifier-naming)
