// The Python face of the kernels. `_native.pyi` describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "arguments.h"
#include "cpu.h"
#include "crc.h"
#include "queue.h"

namespace tensorsan {
void bind_sketches(nb::module_& module);
}

using namespace nanobind::literals;
using namespace tensorsan;

namespace {

Plan make_plan(u64 address, u64 code, const nb::tuple& shape, const nb::tuple& strides, nb::handle band = nb::none(),
               i64 offset = 0, bool indirect = false) {
    Request request = read_request(address, code, shape, strides);
    if ((request.banded = !band.is_none())) request.band_low = integer(band[0]), request.band_high = integer(band[1]);
    request.offset = offset, request.indirect = indirect;
    return Plan(request);
}

std::vector<Job> make_jobs(const nb::list& requests) {
    std::vector<Job> jobs;
    jobs.reserve(requests.size());
    for (nb::handle item : requests) {
        const nb::tuple request = nb::cast<nb::tuple>(item);
        const size_t size = request.size();
        if (size != 4 && size != 7) throw std::invalid_argument("a request has four items or seven");
        jobs.emplace_back(make_plan(nb::cast<u64>(request[0]), nb::cast<u64>(request[1]),
                                    nb::cast<nb::tuple>(request[2]), nb::cast<nb::tuple>(request[3]),
                                    size == 7 ? request[4] : nb::handle(Py_None), size == 7 ? integer(request[5]) : 0,
                                    size == 7 && integer(request[6])));
    }
    return jobs;
}

// The named tuple of `codes.py`. Filling it here saves a call of its Python constructor for each census.
PyTypeObject* counts_type = &PyTuple_Type;

nb::tuple to_tuple(const Counts& c) {
    nb::object fields[] = {nb::cast(c.nan),       nb::cast(c.posinf), nb::cast(c.neginf),  nb::cast(c.zero),
                           nb::cast(c.subnormal), nb::cast(c.at_max), nb::cast(c.max_abs), nb::cast(c.first_bad)};
    PyObject* counts = PyType_GenericAlloc(counts_type, std::size(fields));
    if (!counts) throw nb::python_error();
    for (size_t i = 0; i < std::size(fields); ++i) PyTuple_SetItem(counts, i, fields[i].release().ptr());
    return nb::steal<nb::tuple>(counts);
}

nb::tuple count(u64 address, u64 code, nb::tuple shape, nb::tuple strides, nb::handle band, i64 offset, bool indirect) {
    const Plan plan = make_plan(address, code, shape, strides, band, offset, indirect);
    std::optional<nb::gil_scoped_release> unlocked;
    if (plan.summary.size >= kValuesWorthUnlocking) unlocked.emplace();
    const Counts counts = count_on_cpu(plan);
    unlocked.reset();
    return to_tuple(counts);
}

Plan plan_of(const View& view) {
    if (view.rank > kMaxAxes) throw std::invalid_argument("an array can have at most 64 axes");
    Request request;
    request.address = view.address, request.code = view.code, request.rank = int(view.rank);
    std::copy_n(view.shape, view.rank, request.shape), std::copy_n(view.strides, view.rank, request.strides);
    return Plan(request);
}

bool count_view(const View* view, Counts* counts) try {
    return *counts = count_on_cpu(plan_of(*view)), true;
} catch (const std::exception&) {
    return false;
}

i64 put_views(void* queue, const View* views, i64 count, u64 stream, const Claim* claim) try {
    std::vector<Job> jobs;
    jobs.reserve(size_t(count));
    for (i64 i = 0; i < count; ++i) jobs.emplace_back(plan_of(views[i]));
    return i64(static_cast<Queue*>(queue)->put(jobs.data(), jobs.size(), pointer<void*>(stream), claim));
} catch (nb::python_error& error) {
    return error.restore(), -1;
} catch (const std::exception& error) {
    return PyErr_SetString(PyExc_RuntimeError, error.what()), -1;
}

bool take_counts(void* queue, Counts* counts) {
    const auto taken = static_cast<Queue*>(queue)->take_one();
    if (taken) *counts = *taken;
    return taken.has_value();
}

u32 crc_at(u64 address, u64 size, u32 crc, unsigned widest) {
    std::optional<nb::gil_scoped_release> unlocked;
    if (size >= 4 * kValuesWorthUnlocking) unlocked.emplace();
    return crc32(pointer<const uint8_t*>(address), size, crc, widest);
}

void init_gpu(Gpu* gpu, std::vector<u64> functions, u64 context, u32 multiprocessors, bool overlaps_launches,
              nb::callable load_kernel, nb::callable fail) {
    Driver driver;
    driver.launch = pointer<decltype(driver.launch)>(functions.at(0));
    driver.get_context = pointer<decltype(driver.get_context)>(functions.at(1));
    driver.push_context = pointer<decltype(driver.push_context)>(functions.at(2));
    driver.pop_context = pointer<decltype(driver.pop_context)>(functions.at(3));
    driver.is_capturing = pointer<decltype(driver.is_capturing)>(functions.at(4));
    driver.load_kernel = [load_kernel](u64 code, Variant variant) {
        return pointer<void*>(nb::cast<u64>(load_kernel(code, int(variant))));
    };
    driver.fail = [fail](const char* what, int status) { fail(what, status); };
    new (gpu) Gpu(std::move(driver), pointer<void*>(context), multiprocessors, overlaps_launches);
}

u64 put(Queue& queue, u64 address, u64 code, nb::tuple shape, nb::tuple strides, u64 stream, nb::handle proof) {
    Job job(make_plan(address, code, shape, strides));
    if (proof.is_none()) return queue.put(&job, 1, pointer<void*>(stream));
    const nb::tuple terms = nb::cast<nb::tuple>(proof);
    if (terms.size() != 6) throw std::invalid_argument("a proof has six items");
    auto real = [&](size_t i) { return nb::cast<double>(terms[i]); };
    const Claim claim{integer(terms[0]), integer(terms[1]), real(2), real(3), real(4), real(5)};
    return queue.put(&job, 1, pointer<void*>(stream), &claim);
}

u64 put_many(Queue& queue, nb::list requests, u64 stream, u64 alarm, double limit) {
    std::vector<Job> jobs = make_jobs(requests);
    return queue.put(jobs.data(), jobs.size(), pointer<void*>(stream), nullptr, {pointer<float*>(alarm), limit});
}

const char* results_of(const GraphCensuses& censuses, const nb::bytes& results) {
    if (results.size() != censuses.size() * sizeof(Result)) throw std::invalid_argument("not this graph's results");
    return results.c_str();
}

template <class Owner>
nb::class_<Owner> bind_owner_of_memory(nb::module_& module, const char* name, u64 slots, u64 result_bytes) {
    nb::class_<Owner> bound(module, name);
    bound.attr("CAPACITY") = Owner::kCapacity;
    bound.attr("DEVICE_BYTES") = slots * sizeof(Slot);
    bound.attr("HOST_BYTES") = slots * result_bytes;
    auto init = [](Owner* owner, Gpu& gpu, u64 device, u64 host) {
        new (owner) Owner(gpu, {pointer<Slot*>(device), pointer<void*>(host)});
    };
    return bound.def("__init__", init, nb::keep_alive<1, 2>());
}

}  // namespace

NB_MODULE(_native, module) {
    // A GPU's objects live as long as the process.
    nb::set_leak_warnings(false);

    module.def("count", count, "address"_a, "code"_a, "shape"_a, "strides"_a, "band"_a = nb::none(), "offset"_a = 0,
               "indirect"_a = false);
    module.attr("COUNT_ADDRESS") = reinterpret_cast<u64>(CountOnCpu(count_view));
    module.def("use_counts_type",
               [](nb::type_object kind) { counts_type = reinterpret_cast<PyTypeObject*>(kind.release().ptr()); });
    module.def("crc32", crc_at, "address"_a, "size"_a, "crc"_a = 0, "widest"_a = 256);
    module.def("crc32_combine", crc32_combine);
    module.def("instruction_sets", instruction_sets);
    module.def("use_instruction_set", use_instruction_set);
    module.def("limit_threads", limit_threads);
    module.def("thread_limit", thread_limit);

    nb::class_<Gpu>(module, "Gpu").def("__init__", init_gpu).def("is_capturing", [](Gpu& gpu, u64 stream) {
        return gpu.is_capturing(pointer<void*>(stream));
    });

    bind_sketches(module);

    bind_owner_of_memory<Queue>(module, "Queue", Queue::kSlots, sizeof(Result))
        .def("put", put, "address"_a, "code"_a, "shape"_a, "strides"_a, "stream"_a, "proof"_a = nb::none())
        .def("put_many", put_many, "requests"_a, "stream"_a, "alarm"_a = 0, "limit"_a = HUGE_VAL)
        .def("take",
             [](Queue& queue) {
                 nb::list finished;
                 while (const auto counts = queue.take_one()) finished.append(to_tuple(*counts));
                 return finished;
             })
        .def("wait",
             [](const Queue& queue, double seconds) {
                 std::optional<nb::gil_scoped_release> unlocked;
                 return queue.wait(seconds, [&] { unlocked.emplace(); });
             })
        .def("addresses",
             [](Queue& queue) {
                 return nb::make_tuple(reinterpret_cast<u64>(&queue), reinterpret_cast<u64>(PutInQueue(put_views)),
                                       reinterpret_cast<u64>(TakeFromQueue(take_counts)));
             })
        .def("outstanding", &Queue::outstanding)
        .def("restart", &Queue::restart);

    bind_owner_of_memory<Watches>(module, "Watches", Watches::kCapacity, sizeof(Replays))
        .def("put_many",
             [](Watches& watches, nb::list requests, u64 stream, bool subnormal_too) {
                 std::vector<Job> jobs = make_jobs(requests);
                 const Watch watch = subnormal_too ? Watch::subnormal_too : Watch::non_finite;
                 return watches.put(jobs.data(), jobs.size(), pointer<void*>(stream), watch);
             })
        .def("news", [](Watches& watches) {
            nb::list all;
            for (const auto& news : watches.news())
                all.append(nb::make_tuple(news.watch, news.replays, news.faults, to_tuple(news.counts)));
            return all;
        });

    nb::class_<GraphCensuses> in_graph(module, "GraphCensuses");
    in_graph.attr("SLOT_BYTES") = sizeof(Slot);
    in_graph.attr("RESULT_BYTES") = sizeof(Result);
    in_graph.def(nb::init<Gpu&>(), nb::keep_alive<1, 2>())
        .def("put_many",
             [](GraphCensuses& censuses, nb::list requests, u64 stream, u64 slots, u64 results) {
                 std::vector<Job> jobs = make_jobs(requests);
                 const Memory memory{pointer<Slot*>(slots), pointer<void*>(results)};
                 censuses.put(jobs.data(), jobs.size(), pointer<void*>(stream), memory);
             })
        .def("counts", [](const GraphCensuses& censuses, nb::bytes results,
                          size_t number) { return to_tuple(censuses.counts(results_of(censuses, results), number)); })
        .def("signs", [](const GraphCensuses& censuses, nb::bytes results, double limit) {
            const std::string signs = censuses.signs(results_of(censuses, results), limit);
            return nb::bytes(signs.data(), signs.size());
        });
}
