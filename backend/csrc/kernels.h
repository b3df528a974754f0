// The tables of single-threaded kernels and of weight formats that each instruction set fills in.
//
// Every kernel gives an output element one fixed order of arithmetic, whatever else is in the
// call. That is what makes a sequence's logits independent of batching and threading.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace {

constexpr int kPanelColumns = 32;  // output columns that are packed together
constexpr int kBlockTokens = 16;   // tokens in a KV block
constexpr int kTileKeys = 64;      // keys that attention takes at a time
constexpr int kTileBlocks = kTileKeys / kBlockTokens;
constexpr int kQueryRows = 6;      // that attention takes at a time; a row is a head of a token
constexpr int kMaxLanes = 16;      // floats in the widest vector
constexpr int kInt8Group = 64;     // inputs that share a scale in a column of int8 weights
constexpr int kInt4Group = 32;

enum class Activation { silu, gelu_tanh };

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }
constexpr int divide_up(int value, int unit) { return (value + unit - 1) / unit; }

// A row of inputs for int8 weights is its scale, in a header of so many floats, and 16-bit codes.
constexpr int kInt8InputHeader = 8;

// One for int4 weights is these, a group each.
struct Int4Inputs {
  int8_t codes[kInt4Group];
  int32_t offset;  // takes away what the weights' stored 8 adds to the products
  float scale;
};

// One panel of a matrix product: y[rows, 32] = x[rows, depth] * panel + bias.
struct LinearTask {
  const float* x;  // as the format has prepared it
  size_t x_stride;
  int rows;
  int depth;
  const char* panel;
  size_t panel_bytes;
  const char* next_panel;  // what the next task reads, to fetch ahead
  const float* bias;
  float* y;
  size_t y_stride;
};

// Consecutive tokens of one sequence, with all the query heads that share one KV head.
// In a block, a head holds keys as [head_dim][16] and then values as [16][padded_dim].
struct AttentionTask {
  const float* q;
  size_t q_stride;
  float* out;
  size_t out_stride;
  int tokens;
  int first_position;
  int group;
  int head_dim;
  int padded_dim;
  float scale;
  const float* head;  // this KV head in block 0
  size_t block_stride;
  const int32_t* blocks;
  // From this position on, a query sees only the newest `window` keys and the sinks.
  int windowed_from;
  int window;
  int sinks;
  int32_t sink_block;
  const float* sink_q;  // the queries that score the sinks, laid out like `q`
  size_t sink_q_stride;
  float* scratch;  // (tokens * group + kQueryRows) * 2 * (padded_dim + kMaxLanes) floats
  const float* following[kTileBlocks];  // what the next task reads first, to fetch ahead
};

struct NormTask {
  const float* update;  // added to the residual first, unless null
  float* residual;
  float* out;
  const float* weight;
  const float* bias;  // may be null
  int width;
  float eps;
  bool centered;  // LayerNorm rather than RMSNorm
};

struct Draw {
  float temperature;  // 0 is greedy
  int top_k;          // 0 is no limit
  float top_p;
  float min_p;
  double uniform;  // in [0, 1)
};

struct Layout;
namespace layouts {
extern const Layout float32, float16, bfloat16, bfloat16_pairs, int8, int4;
}

// A weight format on one instruction set.
struct Format {
  const char* name;
  const Layout& layout;
  void (*multiply)(const LinearTask&);
  // Null if it takes floats. Otherwise a row becomes `prepared_floats` of whatever it needs.
  void (*prepare_inputs)(const float* x, int width, float* out) = nullptr;
  int (*prepared_floats)(int width) = nullptr;
  // For integers: a code for each weight of a padded row, and a bfloat16 scale for each group.
  void (*quantize)(const float* row, int groups, int8_t* codes, uint16_t* scales) = nullptr;
};

struct Formats {
  const Format* rows;
  size_t count;
};

struct Kernels {
  Formats floats;
  void (*attention)(const AttentionTask&);
  void (*add_norm)(const NormTask&);
  // out = activation(gate) * up, or with no `up` the activation alone. Rows must be padded.
  void (*activate)(Activation, const float* gate, const float* up, float* out, int width);
  // Returns -1 when the row has a NaN or no finite maximum. `scratch` holds a padded row.
  int (*sample)(const float* logits, int width, const Draw&, float* scratch);
  void (*log_softmax)(const float* logits, int width, float* out);
};

}  // namespace headrace
