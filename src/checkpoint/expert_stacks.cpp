#include "checkpoint/expert_stacks.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "checkpoint/expert_names.hpp"
#include "checkpoint/tensor_views.hpp"

namespace garfish::detail {
namespace {

/// What follows a projection's name in a parameter of the module, and the part of a layer that this is.
constexpr auto parameter_suffixes = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"", "weight"},
    {"_bias", "bias"},
    {"_blocks", "blocks"},
    {"_scales", "scales"},
    {"_scale_inv", "weight_scale_inv"},
    {"_activation_scale", "activation_scale"},
    {"_weight_scale", "weight_scale"},
    {"_weight_scale_2", "weight_scale_2"},
    {"_input_scale", "input_scale"},
});

/// One part of one projection, for all experts.
struct Stack {
  const StoredTensor* tensor;
  std::string_view projection;
  std::string_view part;
  /// Whether it is the module's own, as "P.down_proj_bias" is, and so is arranged as the family has it. One
  /// of a child, such as "P.down_proj.weight_scale", is always plain.
  bool is_parameter;
};

Stack identify(const StoredTensor& tensor, std::string_view module) {
  const std::string_view name = std::string_view(tensor.name).substr(module.size() + 1);
  if (const std::size_t dot = name.find('.'); dot != std::string_view::npos) {
    std::string_view part = name.substr(dot + 1);
    // Where Granite's "input_linear.weight" has been compressed, it is itself the child.
    if (part.starts_with("weight.")) part.remove_prefix(part.find('.') + 1);
    if (const std::string_view projection = usual_projection(name.substr(0, dot)); !projection.empty())
      return {&tensor, projection, part, false};
  }
  for (const std::string_view projection : {fused_projection, up_projection, down_projection}) {
    for (const auto& [suffix, part] : parameter_suffixes) {
      if (name == concat(projection, suffix)) return {&tensor, projection, part, true};
    }
  }
  tensor.reject(ErrorCode::unsupported, "has no place in any supported layout of experts");
}

/// transformers saves some of the families that transpose without doing so. One stack may be square, but the
/// two together leave no doubt: H is the last dimension of the first and the middle one of the second.
bool are_transposed(const std::vector<Stack>& stacks, const ExpertFamily& family) {
  if (family.stack_order == StackOrder::plain) return false;
  const auto values_of = [&](std::string_view projection) -> const Stack* {
    const auto values = std::ranges::find_if(stacks, [&](const Stack& stack) {
      return stack.projection == projection && stack.part == "weight" && stack.tensor->shape.size() == 3;
    });
    return values == stacks.end() ? nullptr : &*values;
  };
  const Stack* first = values_of(fused_projection);
  const Stack* second = values_of(down_projection);
  if (first != nullptr && second != nullptr) return first->tensor->shape[2] != second->tensor->shape[1];
  if (const Stack* alone = first != nullptr ? first : second; alone != nullptr && alone->is_parameter) {
    alone->tensor->reject(
        ErrorCode::unsupported,
        "may or may not be transposed, and the other projection has no such stack to tell by");
  }
  return false;
}

bool is_one_scale(const Stack& stack, const StoredTensor& tensor) {
  return stack.part.find("scale") != std::string_view::npos &&
         std::ranges::all_of(tensor.shape, [](std::int64_t size) { return size == 1; });
}

void check_stack(const Stack& stack, const ExpertFamily& family) {
  const StoredTensor& tensor = *stack.tensor;
  if (tensor.element_bits() % 8 != 0)
    tensor.reject(ErrorCode::unsupported, concat("is ", tensor.type, ", which is not supported in a stack"));
  if (family.stack_order == StackOrder::alternating && !stack.is_parameter && stack.part == "weight")
    tensor.reject(ErrorCode::unsupported, "does not tell whether the outputs of gate and up alternate");
  if (is_one_scale(stack, tensor)) return;
  const bool has_blocks = stack.part == "blocks";
  if (tensor.shape.empty() || tensor.shape[0] != family.mixture.experts ||
      (has_blocks ? tensor.shape.size() != 4 || tensor.shape[3] != 16 : tensor.shape.size() > 3)) {
    tensor.reject(ErrorCode::invalid_file,
                  concat("is ", to_string(tensor.shape), ", which is not a stack of the config's ",
                         family.mixture.experts, " experts"));
  }
}

/// One expert's slice of a stack. A stack that is a single scale is returned whole, since it serves all
/// experts.
StoredTensor share_of(const Stack& stack, std::int32_t expert, bool is_transposed) {
  if (is_one_scale(stack, *stack.tensor)) return *stack.tensor;
  StoredTensor share = slice_of(*stack.tensor, expert);
  share.name += concat("[", expert, "]");
  if (stack.part == "blocks") share.shape = {share.shape[0], share.shape[1] * share.shape[2]};
  return is_transposed && stack.is_parameter && share.shape.size() == 2 ? transposed(share) : share;
}

/// The gate's half (0) or the up projection's half (1) of an expert's slice. A single scale is returned
/// whole, since it serves both.
StoredTensor half_of(const Stack& stack, const StoredTensor& share, int half, bool alternates) {
  if (is_one_scale(stack, share)) return share;
  if (share.shape.empty() || share.shape[0] % 2 != 0) {
    share.reject(ErrorCode::invalid_file,
                 concat("is ", to_string(share.shape), ", which gate and up cannot have half each of"));
  }
  const std::int64_t rows = share.shape[0] / 2;
  return alternates && stack.is_parameter ? rows_of(share, half, rows, 2)
                                          : rows_of(share, half * rows, rows, 1);
}

}  // namespace

TensorMap::Entries unstack(std::string_view module, const std::vector<const StoredTensor*>& tensors,
                           const ExpertFamily& family, FusedMatrices fused) {
  std::vector<Stack> stacks;
  for (const StoredTensor* tensor : tensors)
    check_stack(stacks.emplace_back(identify(*tensor, module)), family);
  const bool is_transposed = are_transposed(stacks, family);
  const bool alternates = family.stack_order == StackOrder::alternating;
  const std::string list = list_of_experts(module);

  TensorMap::Entries views;
  for (const Stack& stack : stacks) {
    for (std::int32_t expert = 0; expert < family.mixture.experts; ++expert) {
      const auto add = [&](std::string_view projection, const StoredTensor& view) {
        if (!views.emplace(concat(list, ".", expert, ".", projection, ".", stack.part), view).second)
          stack.tensor->reject(ErrorCode::invalid_file, "holds what another tensor holds too");
      };
      const StoredTensor share = share_of(stack, expert, is_transposed);
      if (stack.projection == fused_projection && (alternates || fused == FusedMatrices::split)) {
        add(gate_projection, half_of(stack, share, 0, alternates));
        add(up_projection, half_of(stack, share, 1, alternates));
      } else {
        add(stack.projection, share);
      }
    }
  }
  return views;
}

}  // namespace garfish::detail
