// Counts and sketches random layouts in buffers of exactly their size, for ASan and UBSan. Arguments: the formats' codes.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "cpu.h"
#include "sketch_cpu.h"

using namespace tensorsan;

static std::mt19937_64 random_bits;
static i64 below(i64 limit) { return i64(random_bits() % u64(limit)); }

static bool instruction_sets_agree(u64 code, i64 long_axis) {
    const i64 bits = Encoding(code).value_bits();
    Request request;
    request.code = code, request.rank = int(1 + below(3));
    i64 step = 1 + below(4) / 3, low = 0, high = 0;
    for (int axis = request.rank - 1; axis >= 0; --axis) {
        request.shape[axis] = axis == request.rank - 1 ? long_axis : 1 + below(4);
        request.strides[axis] = below(4) ? step : -step;
        (request.strides[axis] < 0 ? low : high) += (request.shape[axis] - 1) * request.strides[axis];
        step = step * request.shape[axis] + below(2);
    }
    request.banded = request.rank > 1 && !below(3), request.band_low = -below(3), request.band_high = below(long_axis);
    const i64 misalignment = below(3);
    std::vector<u8> memory(size_t(misalignment + ((high - low + 1) * bits + 7) / 8));
    for (size_t i = 0; i < memory.size(); i += 1 + memory.size() / 4096) memory[i] = u8(below(2) ? 255 : below(256));
    request.address = reinterpret_cast<u64>(memory.data() + misalignment), request.offset = -low * bits;

    const Plan plan(request);
    std::vector<Counts> found;
    std::vector<u64> fingerprints;
    for (const std::string& name : instruction_sets()) {
        use_instruction_set(name);
        found.push_back(count_on_cpu(plan));
        fingerprints.push_back(sketch_on_cpu(OrderedPlan(request), -1).fingerprint);
    }
    if (fingerprints.front() != fingerprints.back()) return false;
    if (Encoding(code).first_bad_only) return found.front().first_bad == found.back().first_bad;
    return !std::memcmp(&found.front(), &found.back(), sizeof(Counts));
}

int main(int count, char** arguments) {
    limit_threads(3);
    bool agree = instruction_sets_agree(std::strtoull(arguments[1], nullptr, 10), 1'200'000);
    for (int i = 1; i < count; ++i)
        for (int round = 0; round < 12; ++round)
            agree &= instruction_sets_agree(std::strtoull(arguments[i], nullptr, 10), 1 + below(round ? 300 : 9000));
    return !agree;
}
