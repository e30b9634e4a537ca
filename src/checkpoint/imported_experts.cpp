#include "checkpoint/imported_experts.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "checkpoint/expert_names.hpp"
#include "weights/view.hpp"

namespace garfish::detail {
namespace {

/// A layer with the tensors that it came from.
struct Member {
  LayerTensors tensors;
  ImportedLayer* layer;
};

/// One projection of every expert. Those of gate and up count as one, since they will be fused.
using Members = std::vector<Member>;

/// If any expert has zero points, all get them. An importer reports a layer as symmetric if its zero points
/// all happen to be the middle code.
void share_zero_points(const Members& members) {
  if (std::ranges::none_of(members, [](const Member& member) { return member.layer->zeros != nullptr; }))
    return;
  for (const Member& member : members) {
    if (has_integer_codes(member.layer->scheme)) member.layer->scheme.zero_kind = ZeroKind::point;
  }
}

/// Gives all experts an input order of the same length. Under act-order, a solver leaves an expert that
/// calibration hardly reached in the plain order.
void share_order_length(const Members& members) {
  std::int64_t longest = 0;
  for (const Member& member : members) longest = std::max(longest, member.layer->order_length);
  for (const Member& member : members) member.layer->order_length = longest;
}

/// All that must be alike among experts, in words.
std::string form_of(const Member& member) {
  const ImportedLayer& layer = *member.layer;
  std::string form = concat(layer.scheme.description(), " ", layer.outputs, "x", layer.inputs);
  for (const std::string_view part : {"scales", "scale", "weight_scale", "weight_scale_inv"}) {
    if (const StoredTensor* scales = member.tensors.find(part)) form += concat(", ", scales->type, " scales");
  }
  if (const StoredTensor* pre_scale = member.tensors.find("pre_quant_scale"))
    form += concat(", ", pre_scale->type, " pre-scale");
  return layer.bias ? form + ", bias" : form;
}

void check_alike(const Members& members) {
  const std::string first = form_of(members.front());
  for (const Member& member : members) {
    if (const std::string form = form_of(member); form != first) {
      fail(ErrorCode::unsupported, member.tensors.subject(), " is ", form, ", but ",
           detail::quoted(members.front().tensors.name()), " is ", first,
           "; experts that differ so are not supported");
    }
  }
}

bool hold_the_same(const StoredTensor* one, const StoredTensor* other) {
  return one == nullptr || other == nullptr ? one == other : one->read() == other->read();
}

/// A gate and its up projection run as one product, so they must take their input in the same form.
void check_same_input(const Member& gate, const Member& up) {
  const auto refuse_if = [&](bool differs, std::string_view what, std::string_view remedy = "") {
    if (!differs) return;
    fail(ErrorCode::unsupported, up.tensors.subject(), " has another ", what,
         " than its gate, which is not supported", remedy);
  };
  refuse_if(!hold_the_same(gate.layer->group_indices, up.layer->group_indices), "input order (act-order)");
  refuse_if(!hold_the_same(gate.tensors.find("pre_quant_scale"), up.tensors.find("pre_quant_scale")),
            "pre-scale");
  refuse_if(gate.layer->input_scale != up.layer->input_scale, "input scale", weight_only_remedy);
}

void check_shapes(const Member& up, const Member& down, bool is_fused, const Json& hidden_size) {
  const std::int64_t hidden = hidden_size.is_present() ? hidden_size.integer() : up.layer->inputs;
  if (up.layer->inputs == hidden && down.layer->outputs == hidden &&
      up.layer->outputs == (is_fused ? 2 : 1) * down.layer->inputs)
    return;
  fail(ErrorCode::invalid_file, up.tensors.subject(), " is ", up.layer->outputs, "x", up.layer->inputs,
       " and ", detail::quoted(down.tensors.name()), " is ", down.layer->outputs, "x", down.layer->inputs,
       ", which does not make an expert for a hidden size of ", hidden);
}

}  // namespace

ImportedExperts::ImportedExperts(ExpertTensors stored, ExpertFamily kind,
                                 const std::function<ImportedLayer(LayerTensors&)>& import_matrix)
    : tensors(std::move(stored)), family(std::move(kind)), matrices(family.mixture.experts) {
  const std::vector<std::string>& projections = tensors.projections();
  Members ups;
  Members downs;
  for (std::int32_t expert = 0; expert < family.mixture.experts; ++expert) {
    std::vector<ImportedLayer>& layers = matrices[expert];
    layers.reserve(projections.size());  // The members point into it.
    for (const std::string& projection : projections) {
      LayerTensors own = tensors.matrix(expert, projection);
      layers.push_back(import_matrix(own));
      (&projection == &projections.back() ? downs : ups).push_back({std::move(own), &layers.back()});
    }
  }
  for (const Members* members : {&ups, &downs}) {
    share_zero_points(*members);
    check_alike(*members);
    share_order_length(*members);
  }
  check_shapes(ups.front(), downs.front(), projections.front() == fused_projection, family.hidden_size);
  if (ups.size() == downs.size()) return;
  for (std::size_t gate = 0; gate < ups.size(); gate += 2) check_same_input(ups[gate], ups[gate + 1]);
}

}  // namespace garfish::detail
