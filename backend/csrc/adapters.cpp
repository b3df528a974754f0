#include "adapters.h"

#include <algorithm>

namespace headrace {
namespace {

constexpr int kPieceRows = 48, kPieceRanks = 16;

size_t weight_bytes(bool halves) { return halves ? 2 : 4; }

}  // namespace

Adapter::Adapter(const std::vector<Site>& sites, const std::vector<std::array<int, 4>>& table,
                 const std::vector<float>& scales, std::shared_ptr<const char> data, size_t bytes,
                 bool halves)
    : data(data), halves(halves), updates(sites.size()) {
  require(scales.size() == table.size(), "each update needs a scale");
  size_t used = 0;
  for (size_t i = 0; i < table.size(); ++i) {
    const auto [site, first, panels, rank] = table[i];
    require(site >= 0 && size_t(site) < sites.size(), "an update's site is not the model's");
    require(first >= 0 && panels > 0 && panels <= divide_up(sites[site].outputs, kPanelColumns) - first,
            "an update's outputs are not its site's");
    require(rank > 0 && rank <= (1 << 20) && rank % kRankUnit == 0, "an update's rank is out of range");
    const size_t each = rank * weight_bytes(halves);
    const size_t down = round_up(sites[site].inputs, kMaxLanes) * each,
                 up = each * panels * kPanelColumns;
    require(down + up <= bytes - used, "the adapter's weights end too soon");
    updates[site].push_back(
        {first, panels, rank, scales[i], data.get() + used, data.get() + used + down});
    used += down + up;
  }
}

void Adaptation::sort_rows(const Batch& batch, bool per_output) {
  const auto& slots = slots_->slots;
  for (auto& rows : rows_) rows.clear();
  double id = 0;
  size_t slot = slots.size();
  for (size_t row = 0; row < (per_output ? batch.outputs : batch.token_ids).size(); ++row) {
    const size_t token = per_output ? batch.outputs[row] : row;
    if (const double own = batch.columns[token * batch.column_count + column_]; own != id) {
      const auto is_own = [&](const auto& each) { return each.adapter && each.id == own; };
      id = own, slot = std::find_if(slots.begin(), slots.end(), is_own) - slots.begin();
    }
    if (slot == slots.size()) continue;
    rows_.resize(std::max(rows_.size(), slot + 1));
    rows_[slot].push_back(int(row));
  }
}

void Adaptation::shrink(const Batch& batch, bool per_output, float* x, size_t stride) {
  sort_rows(batch, per_output);
  products_.clear(), pieces_.clear();
  size_t floats = 0;
  for (size_t slot = 0; slot < rows_.size(); ++slot) {
    if (rows_[slot].empty()) continue;
    const Adapter& adapter = *slots_->slots[slot].adapter;
    for (const Update& update : adapter.updates[site_]) {
      for (int row = 0; row < int(rows_[slot].size()); row += kPieceRows) {
        for (int rank = 0; rank < update.rank; rank += kPieceRanks) {
          pieces_.push_back({int(products_.size()), row, rank});
        }
      }
      products_.push_back({&update, adapter.halves, &rows_[slot], floats});
      floats += round_up(rows_[slot].size() * update.rank, kMaxLanes);
    }
  }
  if (is_idle()) return;
  processor_.reserve_shared(floats);
  const int width = slots_->sites[site_].inputs;
  processor_.pool.run(int(pieces_.size()), [&](int index, int) {
    const auto [product, row, rank] = pieces_[index];
    const auto [update, halves, rows, thin] = products_[product];
    const char* weights = update->down + rank * round_up(width, kMaxLanes) * weight_bytes(halves);
    processor_.kernels.shrink[halves]({weights, std::min(kPieceRanks, update->rank - rank),
                                       rows->data() + row,
                                       std::min(kPieceRows, int(rows->size()) - row), 0, x, stride,
                                       processor_.shared() + thin + size_t(row) * update->rank + rank,
                                       size_t(update->rank), width, update->scale});
  });
}

const char* Adaptation::Product::weights_for(int panel) const {
  const int index = panel - update->first_panel;
  return index >= 0 && index < update->panels ? update->up + index * panel_bytes() : nullptr;
}

size_t Adaptation::Product::panel_bytes() const {
  return update->rank * kPanelColumns * weight_bytes(halves);
}

void Adaptation::list_reads(int panel, Prefetches& wanted) const {
  for (const Product& product : products_) {
    if (const char* weights = product.weights_for(panel); weights && wanted.count < wanted.kMost) {
      wanted.ranges[wanted.count++] = {weights, weights + product.panel_bytes()};
    }
  }
}

void Adaptation::expand(int panel, int first_row, int count, float* y, size_t stride) const {
  for (const Product& product : products_) {
    const char* weights = product.weights_for(panel);
    if (!weights) continue;
    const int *all = product.rows->data(), *first = all, *end = all + product.rows->size();
    if (*first < first_row) first = std::lower_bound(first, end, first_row);
    if (end[-1] >= first_row + count) end = std::lower_bound(first, end, first_row + count);
    const size_t rank = product.update->rank;
    processor_.kernels.expand[product.halves](
        {weights, int(rank), first, int(end - first), first_row, y, stride,
         processor_.shared() + product.thin + (first - all) * rank, rank});
  }
}

}  // namespace headrace
