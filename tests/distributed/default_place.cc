// Preloaded by test_ranks.py. Paddle asks this function where to put the empty outputs of a rank
// that is outside an op's mesh, and its CPU build knows no answer.
#include "paddle/phi/common/place.h"

namespace phi::distributed {

Place GetDefaultPlace() {
  Place place;
  place.Reset(AllocationType::CPU);  // Unlike CPUPlace, this needs none of Paddle's libraries.
  return place;
}

}  // namespace phi::distributed
