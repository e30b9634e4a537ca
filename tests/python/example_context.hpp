// What the C++ examples in the docs take as given. They are compiled and not linked, so nothing is defined.
#pragma once

#include <garfish/tensorrt.h>

#include <array>
#include <garfish/garfish.hpp>

extern garfish::Device gpu;
extern garfish::Stream stream;
extern garfish::DType dtype;
extern garfish::Group group;
extern int rank, ranks;
extern std::int64_t batch, tokens, inputs, outputs, max_tokens, max_outputs;
extern garfish::Weights weights, q, k, v, gate, up;
extern garfish::Linear qkv, out, down;
extern garfish::Communicator communicator;
extern garfish::ConstMatrix x, values, bias, attention_norm, mlp_norm, weight;
extern garfish::Matrix y, h, heads, attended, inner, normed, logits, ids, route_weights;
extern garfish::ExpertWeights expert_weights;
extern std::span<std::byte> workspace, raw;
extern void *data, *x_data, *y_data, *scale_data;
std::byte* my_allocate(std::size_t size);
void attend(const garfish::Matrix& heads, const garfish::Matrix& attended, garfish::Stream stream);
