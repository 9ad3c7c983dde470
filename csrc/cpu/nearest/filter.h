// Rules out most keys with integer products, and never one that belongs among the best k.
//
// With q and x a row and a key, each less a centre, their score is
//     gain · q·x + (a term of the key) + (a term of the row).
// An estimate takes q·x from the codes. By Cauchy and Schwarz it is then wrong by at most
//     margin = gain · (|q| · error(x) + error(q) · (|x| + error(x))) + float32's own rounding.
// So a key is out if its estimate lies a margin below the k-th best score found so far, or two
// margins below k other estimates. Centring keeps the margin small for features that are all alike.
#pragma once

#include "nearest/codes.h"
#include "nearest/layout.h"

namespace toan {
namespace {

// A group is the keys of one register tile. Only its two best estimates for each row leave the
// registers, and the lowest bits of an estimate say which member's it is.
constexpr Index kGroup = kTileRows;
constexpr std::uint32_t kMemberBits = 7;

constexpr float kFarFromOverflow = 1e36f;  // rows whose scores could exceed this are not filtered
constexpr float kLowestThreshold = -1e37f, kNoKey = -1e38f;  // −∞ has no bits to spare for a member

// Encoded keys of one class. Member r of group g is key r · groups + g: neighbouring positions of
// an image match alike, and would hide each other in one group.
struct EncodedKeys {
  Index first, groups;  // the first slot; the last slots may hold no key
  float length, error;  // the greatest among them, or NaN
};

class Filter {
 public:
  // For `slots` keys in all, and up to `longest` of them in one call of `select`.
  Filter(const Layout& in, Index slots, Index longest, Arena& arena)
      : in_(in),
        d_(in.d),
        depth_(d_ / kCodesPerWord),
        padded_depth_(round_up(depth_, kLanes)),
        key_centre_(arena.take(d_)),
        query_centre_(arena.take(d_)),
        key_words_(arena.take(slots * depth_)),
        key_steps_(arena.take(slots)),
        key_terms_(arena.take(slots)),
        row_words_(arena.take(kLanes * padded_depth_)),
        query_words_(arena.take(padded_depth_ * kTile)),
        strips_(arena.take<Strip>(kTile / kLanes)),
        best_(arena.take(ceil_div(longest, kGroup) * kTile)),
        second_(arena.take(ceil_div(longest, kGroup) * kTile)) {}

  // Forgets all keys, and takes the centres from a sample. Any centre gives the same results.
  void begin(Range rows, Index first_key, const std::int32_t* keys, Index count) {
    used_ = 0;
    key_centre_length_ =
        mean_of(count, key_centre_, [&](Index i) { return in_.key_at(first_key + keys[i]); });
    if (in_.euclidean) return copy(query_centre_, key_centre_, d_);
    query_centre_length_ =
        mean_of(rows.size(), query_centre_, [&](Index i) { return in_.query_at(rows.begin + i); });
  }

  // Takes round_up(count, kGroup) slots, and may write to kLanes more.
  EncodedKeys add_keys(Index first_key, const std::int32_t* keys, Index count) {
    const Index first = used_, slots = round_up(count, kGroup);
    Vec length = {}, error = {};
    for (Index i = 0; i < slots; i += kLanes) {
      const float* vectors[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        vectors[lane] = in_.key_at(first_key + keys[min(i + lane, count - 1)]);
      Code* codes = reinterpret_cast<Code*>(key_words_ + (first + i) * depth_);
      const Encoded x = encode(vectors, d_, key_centre_, query_centre_, kKeyOffset, codes, d_);
      store(key_steps_ + first + i, x.step);
      store(key_terms_ + first + i, in_.euclidean ? -x.squared : x.along);
      length = pool_max(length, x.length), error = pool_max(error, x.error);
    }
    for (Index i = count; i < slots; ++i) key_terms_[first + i] = kNoKey;
    used_ += slots;
    return {first, slots / kGroup, greatest_lane(length), greatest_lane(error)};
  }

  // Encodes up to kTile rows, one to a lane.
  void load_rows(Range rows) {
    rows_ = rows.size();
    float centres = 0;  // their dot product
    if (!in_.euclidean) centres = dot(query_centre_, key_centre_);
    for (Index first = 0; first < rows_; first += kLanes) {
      const float* vectors[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        vectors[lane] = in_.query_at(rows.begin + min(first + lane, rows_ - 1));
      const Encoded x = encode(vectors, d_, query_centre_, key_centre_, 0,
                               reinterpret_cast<Code*>(row_words_), padded_depth_ * kCodesPerWord);
      for (Index j = 0; j < depth_; j += kLanes) {
        Vec square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i)
          square[i] = load(row_words_ + i * padded_depth_ + j);
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) store(query_word(j + i, first), square[i]);
      }
      Mask offsets = {};
      if constexpr (kKeyOffset != 0)
        for (Index j = 0; j < depth_; ++j)
          multiply_add_codes(offsets, Mask(Bits{} + kKeyOffset * 0x01010101u),
                             Mask(load(query_word(j, first))));
      const Vec term = in_.euclidean ? -x.squared : x.along + centres;
      strips_[first / kLanes] = {-offsets, x.step * gain(), term, x.length, x.error};
    }
  }

  // Calls visit(group, one, any) with two masks of rows: those that may match only the group's
  // `best_member`, and those that may match any. `floors` has each row's k-th best score, or NaN.
  // Returns the mask of the rows that it leaves to an exhaustive search instead.
  template <class Visit>
  std::uint64_t select(EncodedKeys keys, const float* floors, Visit visit) {
    const Index lanes = round_up(rows_, kLanes);
    Index lane = 0;
    for (; lane + kTileColumns <= lanes; lane += kTileColumns) estimate<kTileVectors>(keys, lane);
    for (; lane + 2 * kLanes <= lanes; lane += 2 * kLanes) estimate<2>(keys, lane);
    if (lane < lanes) estimate<1>(keys, lane);

    std::uint64_t left = 0;
    for (lane = 0; lane < lanes; lane += kLanes)
      left |= std::uint64_t(set_thresholds(keys, lane, load(floors + lane))) << lane;
    const std::uint64_t real_rows = first_bits(rows_);
    const std::uint64_t filtered = real_rows & ~left;
    for (Index group = 0; filtered && group < keys.groups; ++group) {
      const std::uint64_t some = passing(best_ + group * kTile) & filtered;
      if (!some) continue;
      const std::uint64_t several = passing(second_ + group * kTile) & filtered;
      visit(group, some & ~several, several);
    }
    return real_rows & left;
  }

  INLINE Index best_member(Index group, Index row) const {
    return bits_of(best_ + group * kTile + row) & kMemberBits;
  }

 private:
  // A vector of rows.
  struct Strip {
    Mask start;  // of a sum of products, which cancels the keys' offset
    Vec step;    // with the gain
    Vec term, length, error;
  };

  const Layout& in_;
  const Index d_, depth_, padded_depth_;  // the last two in words
  float *const key_centre_, *const query_centre_;
  float *const key_words_, *const key_steps_, *const key_terms_;
  float *const row_words_, *const query_words_;
  Strip* const strips_;
  float *const best_, *const second_;  // estimates, [group, row]
  float thresholds_[kTile] = {};
  float key_centre_length_ = 0, query_centre_length_ = 0;
  Index used_ = 0, rows_ = 0;

  float gain() const { return in_.euclidean ? 2 : 1; }

  // The mask of the rows whose estimates reach their thresholds.
  INLINE std::uint64_t passing(const float* estimates) const {
    std::uint64_t rows = 0;
    UNROLL for (Index i = 0; i < kTile; i += kLanes)
      rows |= std::uint64_t(lanes_not_below(load(estimates + i), load(thresholds_ + i))) << i;
    return rows;
  }

  // The rows' words are panels [word, row], each as wide as a register tile.
  float* query_word(Index word, Index row) const {
    return query_words_ + (row / kTileColumns * padded_depth_ + word) * kTileColumns +
           row % kTileColumns;
  }

  static float greatest_lane(Vec x) {
    Vec greatest = x;
    for (int i = 0; i < kLanes; ++i) greatest = pool_max(greatest, splat(x[i]));
    return greatest[0];
  }

  float dot(const float* a, const float* b) const {
    Vec sum = {};
    for (Index j = 0; j < d_; j += kLanes) sum += load(a + j) * load(b + j);
    return sum_of_lanes(sum);
  }

  // Sets `mean` to that of a sample of vector(0) to vector(count − 1), and returns its length.
  template <class Vector>
  float mean_of(Index count, float* mean, Vector vector) const {
    const Index samples = min(count, 32);
    zero(mean, d_);
    for (Index i = 0; i < samples; ++i) {
      const float* x = vector((2 * i + 1) * count / (2 * samples));
      for (Index j = 0; j < d_; j += kLanes) add_to(mean + j, load(x + j) * (1.f / samples));
    }
    return length_of(splat(dot(mean, mean)))[0];
  }

  // Writes each group's two best estimates for kVectors vectors of rows, less the rows' own terms.
  template <int kVectors>
  __attribute__((noinline)) void estimate(EncodedKeys keys, Index lane) const {
    const Index depth = depth_, groups = keys.groups;
    const Strip* strips = strips_ + lane / kLanes;
    const float *panel = query_word(0, lane), *words = key_words_ + keys.first * depth;
    const float *steps = key_steps_ + keys.first, *terms = key_terms_ + keys.first;
    float *bests = best_ + lane, *seconds = second_ + lane;
    for (Index group = 0; group < groups; ++group) {
      Mask sums[kGroup][kVectors];
      UNROLL for (int r = 0; r < kGroup; ++r)
        UNROLL for (int v = 0; v < kVectors; ++v)
          sums[r][v] = kKeyOffset ? strips[v].start : Mask{};
      Index j = 0;
      do {
        Mask rows[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v)
          rows[v] = Mask(load(panel + j * kTileColumns + v * kLanes));
        UNROLL for (int r = 0; r < kGroup; ++r) {
          const Mask word = Mask(Bits{} + bits_of(words + r * groups * depth + j));
          UNROLL for (int v = 0; v < kVectors; ++v)
            multiply_add_codes(sums[r][v], word, rows[v]);
        }
      } while (++j < depth);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec step = strips[v].step;
        Vec best, second;
        UNROLL for (int r = 0; r < kGroup; ++r) {
          const Vec product = __builtin_convertvector(sums[r][v], Vec) * steps[r * groups];
          const Vec x = Vec((Bits(product * step + terms[r * groups]) & ~kMemberBits) | r);
          if (r > 0) second = r == 1 ? min(best, x) : max(second, min(best, x));
          best = r == 0 ? x : max(best, x);
        }
        store(bests + v * kLanes, best), store(seconds + v * kLanes, second);
      }
      words += depth, ++steps, ++terms;
      bests += kTile, seconds += kTile;
    }
  }

  // The k-th highest of the groups' best estimates, for k <= kKept. So k keys reach it.
  template <int kKept>
  Vec kth_best(Index groups, Index lane) const {
    Vec kept[kKept];
    UNROLL for (Vec& x : kept) x = splat(-__builtin_inff());
    for (Index group = 0; group < groups; ++group) {
      Vec x = load(best_ + group * kTile + lane);
      UNROLL for (Vec& higher : kept) {
        const Vec lower = min(higher, x);
        higher = max(higher, x), x = lower;
      }
    }
    Vec kth = kept[0];
    UNROLL for (int i = 1; i < kKept; ++i) kth = i < in_.k ? kept[i] : kth;
    return kth;
  }

  Vec kth_best(Index groups, Index lane) const {
    if (in_.k == 1) return kth_best<1>(groups, lane);
    if (in_.k <= 3) return kth_best<3>(groups, lane);
    if (in_.k <= 8) return kth_best<8>(groups, lane);
    if (in_.k <= kMostEstimatedK) return kth_best<kMostEstimatedK>(groups, lane);
    return splat(-__builtin_inff());
  }

  // Returns the mask of the lanes for which the filter is unsound or would leave too many keys.
  std::uint32_t set_thresholds(EncodedKeys keys, Index lane, Vec floors) {
    const Strip& rows = strips_[lane / kLanes];
    // `size` bounds every score, term and partial sum. Each passes through at most d / kLanes + 8
    // roundings of 2⁻²⁴; a score and its estimate together have fewer than eight such errors,
    // and the member's bits add 2⁻²⁰.
    const Vec size = in_.euclidean ? (rows.length + keys.length) * (rows.length + keys.length)
                                   : (rows.length + query_centre_length_) *
                                         (keys.length + key_centre_length_);
    const float rounding = (d_ / kLanes + 8) * 0x1p-21f + 0x1p-20f;
    const Vec from_codes = rows.length * keys.error + rows.error * (keys.length + keys.error);
    const Vec margin = gain() * from_codes + rounding * size;

    Vec threshold = max(kth_best(keys.groups, lane) - 2 * margin, splat(kLowestThreshold));
    threshold = max(floors - rows.term - margin, threshold);  // ignores a floor of NaN
    store(thresholds_ + lane, threshold);

    // A key costs about three times as much to score alone as in the exhaustive search's grid.
    Mask whole_groups = {};
    for (Index group = 0; group < keys.groups; ++group) {
      const Vec second = load(second_ + group * kTile + lane);
      whole_groups = second >= threshold ? whole_groups + 1 : whole_groups;
    }
    const Vec share = __builtin_convertvector(whole_groups, Vec) / float(keys.groups);
    return lanes_not_below(size, splat(kFarFromOverflow)) | lanes_not_below(share, splat(1.f / 3));
  }
};

}  // namespace
}  // namespace toan
