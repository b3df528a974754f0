#include "grouped_matrix.h"

#include <algorithm>

#include "formats/floats.h"
#include "formats/grouped.h"
#include "require.h"

namespace headrace {
namespace {

size_t checked_panel_bytes(const Layout& layout, const Scaling& scaling, int inputs,
                           const std::vector<int>& order) {
  const size_t depth = order.empty() ? inputs : order.size();
  require(layout.level, "the format is not a grouped one");
  require(inputs > 0 && depth < (1 << 26) && depth % kUnitInputs == 0,
          "a grouped matrix has whole units of inputs");
  require(scaling.block >= kUnitInputs && kStageInputs % scaling.block == 0,
          "a block must divide a stage");
  require(std::all_of(order.begin(), order.end(), [&](int at) { return at >= -1 && at < inputs; }),
          "the order names an input that there is not");
  const auto bytes = [&](int count) { return Stage(scaling, layout.bits, layout.group, count).bytes; };
  return depth / kStageInputs * bytes(kStageInputs) + bytes(depth % kStageInputs);
}

// Takes `bits` of each of a unit's codes, from bit `first`.
void write_plane(const uint8_t* codes, int first, int bits, char* plane) {
  uint32_t lines[8] = {};
  for (int quad = 0; quad < kUnitInputs / 4; ++quad) {
    const auto [line, shift] = plane_place(bits, quad);
    lines[line] |= (word_at<uint32_t>(codes, quad) >> first & 0x01010101u * ((1 << bits) - 1)) << shift;
  }
  for (int line = 0; line < bits; ++line) std::memcpy(plane + line * kPlaneLineBytes, lines + line, 4);
}

int read_plane(const char* plane, int bits, int input) {
  const auto [line, shift] = plane_place(bits, input / 4);
  return uint8_t(plane[line * kPlaneLineBytes + input % 4]) >> shift & ((1 << bits) - 1);
}

float float_at(Float type, const char* line, int index) {
  if (type == Float::f32) return word_at<float>(line, index);
  if (type == Float::exponent) return from_bf16(uint16_t(uint8_t(line[index]) << 7));
  const auto half = word_at<uint16_t>(line, index);
  return type == Float::f16 ? Float16::widened(half) : from_bf16(half);
}

}  // namespace

GroupedMatrix::GroupedMatrix(Processor& processor, const Format& format, Scaling scaling, int outputs,
                             int inputs, std::vector<int> order, const float* bias)
    : Matrix(processor, format, outputs, inputs,
             checked_panel_bytes(format.layout, scaling, inputs, order), bias) {
  scaling_ = scaling, order_ = std::move(order);
}

void GroupedMatrix::fill(Processor& processor, int first_output, const GroupedRows& rows) {
  require(
      first_output >= 0 && first_output % kPanelColumns == 0 && rows.count <= outputs - first_output,
      "the rows must start a panel, and fit the matrix");
  std::lock_guard lock(processor.in_use);
  processor.pool.run(divide_up(rows.count, kPanelColumns), [&](int index, int) {
    const int first = index * kPanelColumns;
    for (int row = first; row < std::min(rows.count, first + kPanelColumns); ++row) {
      fill_column(rows, row, row - first, panel(first_output / kPanelColumns + index));
    }
  });
}

void GroupedMatrix::fill_column(const GroupedRows& rows, size_t row, int column, char* to) const {
  const int bits = format.layout.bits, low = low_bits(bits), group = format.layout.group;
  const int size = float_bytes(scaling_.type);
  size_t block = row * divide_up(depth(), scaling_.block), factor = row * (depth() / group);
  const uint8_t* codes = rows.codes + row * depth();
  for (int left = depth(); left > 0; left -= kStageInputs) {
    const Stage stage(scaling_, bits, group, left);
    for (int i = 0; i < stage.blocks; ++i, ++block) {
      char* line = to + i * stage.block_bytes + column * size;
      std::memcpy(line, rows.scales + block * size, size);
      if (rows.shifts) std::memcpy(line + kPanelColumns * size, rows.shifts + block * size, size);
    }
    for (int i = 0; rows.factors && i < stage.inputs / group; ++i, ++factor) {
      char* line = to + stage.factors + i * stage.group_bytes + column;
      *line = char(rows.factors[factor]);
      if (rows.shift_factors) line[kPanelColumns] = char(rows.shift_factors[factor]);
    }
    for (int unit = stage.units; unit < stage.bytes; unit += bits * kPlaneLineBytes) {
      char* plane = to + unit + 4 * column;
      write_plane(codes, 0, low, plane);
      if (bits > low) write_plane(codes, low, bits - low, plane + low * kPlaneLineBytes);
      codes += kUnitInputs;
    }
    to += stage.bytes;
  }
}

void GroupedMatrix::add_output_to(int output, float* row) const {
  const int bits = format.layout.bits, low = low_bits(bits), group = format.layout.group;
  const int column = output % kPanelColumns;
  const char* from = panel(output / kPanelColumns);
  for (int first = 0; first < depth(); first += kStageInputs) {
    const Stage stage(scaling_, bits, group, depth() - first);
    for (int start = 0; start < stage.inputs; start += group) {
      const char* block = from + start / scaling_.block * stage.block_bytes;
      const char* factors = from + stage.factors + start / group * stage.group_bytes + column;
      const auto factor = [&](int line) {
        return scaling_.has_factors ? int8_t(factors[line * kPanelColumns]) : 1;
      };
      const auto shift = [&] { return float_at(scaling_.type, block, kPanelColumns + column); };
      const float scale = float_at(scaling_.type, block, column) * factor(0);
      const float minimum = scaling_.shift == Shift::minimums ? shift() * factor(1) : 0;
      const float zero = scaling_.shift == Shift::zeros ? shift() : 0;
      const char* plane =
          from + stage.units + start / kUnitInputs * bits * kPlaneLineBytes + 4 * column;
      for (int input = start; input < start + group; ++input) {
        int code = read_plane(plane, low, input % kUnitInputs);
        if (bits > low) {
          code |= read_plane(plane + low * kPlaneLineBytes, bits - low, input % kUnitInputs) << low;
        }
        const float level = scaling_.shift == Shift::none ? format.layout.level(code) : code - zero;
        const int at = order_.empty() ? first + input : order_[first + input];
        if (at >= 0) row[at] += scale * level + minimum;
      }
    }
    from += stage.bytes;
  }
}

}  // namespace headrace
