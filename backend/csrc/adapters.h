// LoRA adapters. A site is a matrix of the model, and an update changes some of its outputs.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "batch.h"
#include "processor.h"

namespace headrace {

struct Site {
  int outputs, inputs;
};

struct Update {
  int first_panel, panels, rank;
  float scale;
  // `down` has runs of kMaxLanes inputs for kRankUnit ranks in turn. `up` has a panel's 32 columns
  // for each rank. Both are padded with zeros.
  const char *down, *up;
};

struct Adapter {
  // `table` has an update's site, first panel, panels and rank in each row. Their weights lie in
  // `data` in that order, in float16 or float32.
  Adapter(const std::vector<Site>& sites, const std::vector<std::array<int, 4>>& table,
          const std::vector<float>& scales, std::shared_ptr<const char> data, size_t bytes,
          bool halves);

  std::shared_ptr<const char> data;
  bool halves;
  std::vector<std::vector<Update>> updates;  // by site
};

// The adapters that a batch may use. A row names one by its id, and any other number is none.
struct AdapterSlots {
  struct Slot {
    double id;
    std::shared_ptr<Adapter> adapter;
  };
  std::vector<Site> sites;
  std::vector<Slot> slots;
};

// The updates of one site in one step.
class Adaptation {
 public:
  Adaptation(Processor& processor, std::shared_ptr<AdapterSlots> slots, int site, int column)
      : processor_(processor), slots_(std::move(slots)), site_(site), column_(column) {}

  // Sorts the rows by adapter, and takes them down to the updates' ranks.
  void shrink(const Batch& batch, bool per_output, float* x, size_t stride);
  bool is_idle() const { return products_.empty(); }
  // What `expand` reads for a panel.
  void list_reads(int panel, Prefetches& wanted) const;
  // Adds the updates to one panel of so many rows. `y` is that of the first.
  void expand(int panel, int first_row, int rows, float* y, size_t stride) const;

 private:
  // An update, and the rows that have it.
  struct Product {
    const Update* update;
    bool halves;
    const std::vector<int>* rows;
    size_t thin;  // where its rows lie among the shared floats

    // Null if the update leaves that panel alone.
    const char* weights_for(int panel) const;
    size_t panel_bytes() const;
  };
  struct Piece {
    int product, first_row, first_rank;
  };

  void sort_rows(const Batch& batch, bool per_output);

  Processor& processor_;
  std::shared_ptr<AdapterSlots> slots_;
  int site_, column_;
  std::vector<std::vector<int>> rows_;  // by slot
  std::vector<Product> products_;
  std::vector<Piece> pieces_;
};

}  // namespace headrace
