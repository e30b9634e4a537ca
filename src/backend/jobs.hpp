#pragma once

#include <variant>

#include "backend/interface.hpp"
#include "backend/row_pass.hpp"
#include "quantizer/compensated_rounding.hpp"
#include "quantizer/float_quantizer.hpp"
#include "reference/judging.hpp"
#include "reference/judging_routes.hpp"
#include "weights/dense.hpp"
#include "weights/packing.hpp"
#include "weights/raw_layout.hpp"
#include "weights/unpacking.hpp"

namespace garfish::detail {

/// Work that is written once for every device: `job(index)` for each index below `job.count()`, in any order.
using Job =
    std::variant<PackEpilogues, PackRecords, PackCodes, PackOrder, UnpackCodes, UnpackGroups, Convert,
                 Dequantize, FillRandom, LargestMagnitudes, QuantizeToFloats, RoundWithFeedback, RoundInputs,
                 ExpectOutputs, SummarizeErrors, ReorderCodes, UnswizzleScales, PickRoutes, ExpectCombined>;

struct Quantization;

/// A device's work other than products. All of it runs in stream order, and can be captured.
class Jobs : public Interface {
 public:
  virtual void run(const Job& job, Stream stream) const = 0;
  virtual void quantize(const Quantization& job, Stream stream) const = 0;

  /// Does everything that may block, such as loading kernels. Call it before the first row pass of this type.
  virtual void prepare_row_passes(DType dtype) const = 0;
  /// A `dependent` pass may start while the kernel before it is finishing.
  virtual void pass_over_rows(const RowPass& pass, bool dependent, Stream stream) const = 0;

  /// Does the work of all the packing jobs, with the same bytes as the result. Returns false, and does
  /// nothing, if the device has no such code for these weights. A `chained` pass may overlap the kernels
  /// around it.
  [[nodiscard]] virtual bool pack_in_one_pass(const PackingTask& /*task*/, bool /*chained*/,
                                              Stream /*stream*/) const {
    return false;
  }
};

}  // namespace garfish::detail
