// How matrix products are cut into tasks, and what is done on their way.
#include <algorithm>

#include "program.h"

namespace headrace {
namespace {

constexpr int kTaskFloats = 100000;  // a task's inputs stay in the second-level cache
constexpr int kRowUnit = 48;         // whole tiles on every instruction set
constexpr int kTaskRows = 4800;      // its square fits an int, for cutting it into tiles
constexpr int kPieceInputs = 1024;   // threads share the preparing of a wide row

// Rows that one task multiplies with a panel.
struct Band {
  const Matrix* matrix;
  int first, rows;
};

struct Product {
  Processor& processor;
  Matrices matrices;
  std::shared_ptr<std::vector<int>> bounds;
  Buffer in, out;
  // With this, a task takes a panel of the gate and one of the up projection, and writes only their
  // activation. So the two never leave the thread's own cache.
  std::optional<Activation> gate;
  std::shared_ptr<Adaptation> adaptation;
  std::vector<Band> bands = {};

  int panels() const { return divide_up(out.width, kPanelColumns); }

  // Returns the most rows of a band.
  int plan(int all_rows) {
    const int most = std::min(kTaskRows, int(round_up(divide_up(kTaskFloats, in.width), kRowUnit)));
    bands.clear();
    for (size_t i = 0; i < matrices.size(); ++i) {
      const int start = bounds ? (*bounds)[i] : 0;
      const int64_t rows = bounds ? (*bounds)[i + 1] - start : all_rows;
      for (int band = 0, count = divide_up(int(rows), most); band < count; ++band) {
        const int64_t units = divide_up(int(rows), kRowUnit);
        const int first = int(units * band / count) * kRowUnit;
        const int end = int(std::min(units * (band + 1) / count * kRowUnit, rows));
        bands.push_back({matrices[i].get(), start + first, end - first});
      }
    }
    return most;
  }

  void multiply(int task, int all_rows, float* scratch) const {
    const auto [matrix, first, rows] = bands[task / panels()];
    const int index = task % panels();
    const Band& following = bands[std::min<size_t>((task + 1) / panels(), bands.size() - 1)];
    const char* next = following.matrix->panel((task + 1) % panels());
    const size_t floats = matrix->format.input_floats, stride = floats ? all_rows * floats : in.stride;
    const float* x = floats ? in.data + first * floats : in.row(first);
    float* y = out.row(first) + index * kPanelColumns;
    const auto panel = [&, band = bands[task / panels()]](int number, const char* then, float* to,
                                                          size_t to_stride) {
      if (!adaptation || adaptation->is_idle()) {
        return band.matrix->multiply(number, then, x, stride, band.rows, to, to_stride, nullptr);
      }
      Prefetches wanted;
      if (band.first == 0) adaptation->list_reads(number, wanted);
      band.matrix->multiply(number, then, x, stride, band.rows, to, to_stride, &wanted);
      adaptation->expand(number, band.first, band.rows, to, to_stride);
    };
    if (!gate) return panel(index, next, y, out.stride);
    float* up = scratch + rows * kPanelColumns;
    panel(index, matrix->panel(panels() + index), scratch, kPanelColumns);
    panel(panels() + index, next, up, kPanelColumns);
    for (int at = 0; at < rows * kPanelColumns; at += kPanelColumns, y += out.stride) {
      processor.kernels.activate(*gate, scratch + at, up + at, y, kPanelColumns);
    }
  }

  void operator()(const Batch& batch) {
    const int rows = in.rows(batch), most = plan(rows);
    if (gate) processor.reserve_scratch(2 * most * kPanelColumns);
    processor.pool.run(int(bands.size()) * panels(), [&](int task, int thread) {
      multiply(task, rows, gate ? processor.scratch(thread) : nullptr);
    });
  }
};

}  // namespace

bool are_alike(const Matrices& matrices) {
  return std::all_of(matrices.begin(), matrices.end(), [&](const auto& each) {
    return each && &each->format == &matrices[0]->format && each->inputs == matrices[0]->inputs &&
           each->outputs == matrices[0]->outputs && each->order().size() == matrices[0]->order().size();
  });
}

Buffer Program::prepared(const Buffer& x, const Format& format) {
  if (!format.prepare_inputs) return x;
  const Buffer result =
      claim(divide_up(x.width, format.input_group) * format.input_floats, x.per_output, x.copies);
  // So many inputs of a row, from a multiple of any format's group.
  const auto prepare = [&format, in = own(x), out = result.data](const Batch& batch, int row, int first,
                                                                 int count) {
    const size_t floats = format.input_floats, stride = in.rows(batch) * floats;
    format.prepare_inputs(in.row(row) + first, std::min(count, in.width - first),
                          out + first / format.input_group * stride + row * floats, stride);
  };
  const auto whole = [prepare](const Batch& batch, int row) { prepare(batch, row, 0, INT32_MAX); };
  if (latest_norm_.result == x.data && latest_norm_.ops == ops_.size()) {
    *latest_norm_.then = whole;
  } else if (const int pieces = divide_up(x.width, kPieceInputs); pieces > 2) {
    ops_.push_back([=, in = x.view()](const Batch& batch) {
      processor_->pool.run(in.rows(batch) * pieces, [&](int task, int) {
        prepare(batch, task / pieces, task % pieces * kPieceInputs, kPieceInputs);
      });
    });
  } else {
    record_rowwise(x, whole);
  }
  return result;
}

Buffer Program::ordered(const Buffer& x, const Matrices& matrices, Bounds bounds) {
  if (matrices[0]->order().empty()) return x;
  const Buffer result = claim(matrices[0]->depth(), x.per_output, x.copies);
  record_rowwise(result, [=, in = own(x), out = result.view()](const Batch&, int row) {
    const size_t after =
        bounds ? std::upper_bound(bounds->begin(), bounds->end(), row) - bounds->begin() : 1;
    const float* from = in.row(row);
    float* to = out.row(row);
    for (const int input : matrices[after - 1]->order()) *to++ = input < 0 ? 0 : from[input];
  });
  return result;
}

std::shared_ptr<Adaptation> Program::shrunk(const Buffer& x, const AdaptedSite* adapted) {
  if (!adapted) return nullptr;
  columns_needed_ = std::max(columns_needed_, adapted->column + 1);
  auto adaptation =
      std::make_shared<Adaptation>(*processor_, adapted->slots, adapted->site, adapted->column);
  ops_.push_back([adaptation, in = own(x)](const Batch& batch) {
    adaptation->shrink(batch, in.per_output, in.data, in.stride);
  });
  return adaptation;
}

Buffer Program::multiply(const Buffer& rows_of_floats, const Matrices& matrices, Bounds bounds,
                         std::optional<Activation> gate, const AdaptedSite* adapted) {
  const int outputs = matrices[0]->outputs;
  if (gate && outputs % (2 * kPanelColumns)) {
    return activate(multiply(rows_of_floats, matrices, bounds, {}, adapted), *gate, true);
  }
  const Buffer x = prepared(ordered(rows_of_floats, matrices, bounds), matrices[0]->format);
  const Buffer result = claim(gate ? outputs / 2 : outputs, x.per_output, x.copies);
  const auto adaptation = shrunk(rows_of_floats, adapted);
  ops_.push_back(Product{*processor_, matrices, bounds, own(x), result.view(), gate, adaptation});
  return result;
}

Buffer Program::joined(const Buffer& x, const Matrices& parts, const AdaptedSite* adapted) {
  std::vector<Buffer> claimed, products;
  int width = 0;
  for (const auto& part : parts) {
    claimed.push_back(multiply(x, {part}, nullptr, {}));
    products.push_back(claimed.back().view());
    width += part->outputs;
  }
  const Buffer result = claim(width, x.per_output, x.copies), out = result.view();
  record_rowwise(result, [=](const Batch&, int row) {
    float* to = out.row(row);
    for (const Buffer& each : products) to = std::copy_n(each.row(row), each.width, to);
  });
  if (const auto adaptation = shrunk(x, adapted)) {
    ops_.push_back([=](const Batch& batch) {
      if (adaptation->is_idle()) return;
      processor_->pool.run(divide_up(width, kPanelColumns), [&](int panel, int) {
        adaptation->expand(panel, 0, out.rows(batch), out.data + panel * kPanelColumns, out.stride);
      });
    });
  }
  return result;
}

Buffer Program::linear(const Buffer& x, const Matrices& parts, std::optional<Activation> gate,
                       const AdaptedSite* adapted) {
  int64_t outputs = 0;
  for (const auto& part : parts) {
    require(part && x.width == part->inputs, "the input's width is not the matrix's");
    outputs += part->outputs;
  }
  require(outputs > 0 && outputs < (1 << 28), "a product's outputs are out of range");
  if (adapted) {
    const auto& sites = adapted->slots->sites;
    require(size_t(adapted->site) < sites.size() && size_t(adapted->column) < 1024 &&
                sites[adapted->site].inputs == x.width && sites[adapted->site].outputs == outputs,
            "the adapters' site is not this matrix");
  }
  if (parts.size() == 1) return multiply(x, parts, nullptr, gate, adapted);
  const Buffer product = joined(x, parts, adapted);
  return gate ? activate(product, *gate, true) : product;
}

Buffer Program::linear_by_head(const Buffer& x, const Matrices& matrices) {
  const int heads = int(matrices.size());
  require(heads > 0 && are_alike(matrices) && int64_t{heads} * matrices[0]->inputs == x.width &&
              int64_t{heads} * matrices[0]->outputs < (1 << 28),
          "each head needs a matrix, all of one shape and format");
  const Buffer in = own(x), sorted = claim(x.width / heads, x.per_output, heads);
  const auto bounds = std::make_shared<std::vector<int>>(heads + 1);
  ops_.push_back([=](const Batch& batch) {
    for (int head = 0; head <= heads; ++head) (*bounds)[head] = head * in.rows(batch);
  });
  record_rowwise(in, [=, out = sorted.view()](const Batch&, int row) {
    for (int head = 0; head < heads; ++head) {
      std::copy_n(in.row(row) + head * out.width, out.width, out.row((*bounds)[head] + row));
    }
  });
  const Buffer products = multiply(sorted, matrices, bounds, {});
  const Buffer result = buffer(heads * products.width, x.per_output);
  record_rowwise(result, [=, from = products.view(), out = result.view()](const Batch&, int row) {
    for (int head = 0; head < heads; ++head) {
      std::copy_n(from.row((*bounds)[head] + row), from.width, out.row(row) + head * from.width);
    }
  });
  return result;
}

}  // namespace headrace
