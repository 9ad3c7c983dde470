// The names by which Python passes the fields of kernels.h's structs.
#pragma once

#include "kernels.h"

namespace toan {

// Each function calls visit(name, field) on all fields of a struct.
#define FIELD(name) visit(#name, x.name)

template <class T, class Visit>
void for_fields(Attention<T>& x, Visit visit) {
  FIELD(query), FIELD(key), FIELD(value), FIELD(offsets), FIELD(key_mask), FIELD(seed);
  FIELD(joint), FIELD(scale), FIELD(dropout_p), FIELD(keep);
}

template <class T, class Visit>
void for_fields(AttentionGradients<T>& x, Visit visit) {
  FIELD(query), FIELD(key), FIELD(value);
}

template <class Visit>
void for_fields(Search& x, Visit visit) {
  FIELD(query), FIELD(key), FIELD(first_row), FIELD(first_key), FIELD(offsets), FIELD(key_mask);
  FIELD(batch_rows), FIELD(batch_keys), FIELD(query_area), FIELD(key_area);
  FIELD(half_key), FIELD(bfloat16), FIELD(k), FIELD(euclidean);
}

template <class Visit>
void for_fields(Bilinear& x, Visit visit) {
  FIELD(query), FIELD(weights), FIELD(transposed), FIELD(biases);
  FIELD(group_inputs), FIELD(group_outputs), FIELD(groups);
}

template <class Visit>
void for_fields(BilinearGradients& x, Visit visit) {
  FIELD(prototypes), FIELD(query), FIELD(weights), FIELD(biases), FIELD(conv);
}

template <class Visit>
void for_fields(Conv& x, Visit visit) {
  FIELD(weights), FIELD(bias), FIELD(padding), FIELD(slope), FIELD(pool);
}

#undef FIELD

}  // namespace toan
