// Remembers the place that Python worked out for each stack, and which op made each autograd node.
#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

#include <unordered_set>

#include "python.h"

// The public API would make an object of each frame, and cannot read a local variable quickly.
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE

namespace tensorsan {

template <class Target>
using Ref = c10::intrusive_ptr<Target>;

struct Frame {
    _PyInterpreterFrame* raw;

#if PY_VERSION_HEX >= 0x030D0000
    static Frame innermost() { return {PyThreadState_Get()->current_frame}; }
    const void* instruction() const { return raw->instr_ptr; }
    PyObject* code() const { return object(raw->f_executable); }
#else
    static Frame innermost() { return {PyThreadState_Get()->cframe->current_frame}; }
    const void* instruction() const { return raw->prev_instr; }
    PyObject* code() const { return reinterpret_cast<PyObject*>(raw->f_code); }
#endif
#if PY_VERSION_HEX >= 0x030E0000
    static PyObject* object(_PyStackRef tagged) { return reinterpret_cast<PyObject*>(tagged.bits & ~uintptr_t(3)); }
#else
    static PyObject* object(PyObject* plain) { return plain; }
#endif

    PyObject* self() const {
        PyObject* first = object(raw->localsplus[0]);
        return first && PyCell_Check(first) ? PyCell_GET(first) : first;
    }
};

struct Place : c10::intrusive_ptr_target {
    Object site, when, op;
    Ref<Place> forward;  // its objects' addresses are part of the key, so they must stay taken
    c10::SmallVector<const void*, 6> modules;
};

class Places {
  public:
    explicit Places(const Object& host)
        : module_call_(host.ATTRIBUTE(module_call)),
          run_backward_(host.ATTRIBUTE(run_backward)),
          ignore_blocks_(host.ATTRIBUTE(ignore_blocks).ATTRIBUTE(__dict__)),
          own_blocks_(host.ATTRIBUTE(ignore_blocks).ATTRIBUTE(here)),
          op_context_(host.ATTRIBUTE(recorder).ATTRIBUTE(op_context).ATTRIBUTE(__dict__)),
          thread_(host.ATTRIBUTE(recorder).ATTRIBUTE(op_context).ATTRIBUTE(thread)),
          nodes_kept_(host.ATTRIBUTE(nodes_kept).integer()) {}

    // The key holds all that `OpContext.of` depends on, but for the step. The op also claims its autograd nodes.
    Ref<Place> find(const Object& host, PyObject* op) {
        if (!freed_.empty() || known_.size() > kMostPlaces) forget();
        const auto node = torch::autograd::get_current_node();
        const Ref<Place> forward = node ? maker_of(*node) : Ref<Place>();
        const bool grad_mode = c10::GradMode::is_enabled();
        // A thread's own attributes are slow to read.
        const bool has_closure = op_context_.HAS(saw_closure) && thread_.ATTRIBUTE(has_closure).is_true();
        const bool ignored = ignore_blocks_.HAS(anywhere) && own_blocks_.ATTRIBUTE(depth).is_true();
        uint64_t key = bool(node) | grad_mode << 1 | has_closure << 2 | ignored << 3;
        mix(key, op);
        if (forward) mix(key, forward->site.get()), mix(key, forward->op.get());
        decltype(Place::modules) modules;
        for (Frame frame = Frame::innermost(); frame.raw; frame.raw = frame.raw->previous) {
            if (forward && frame.code() == run_backward_.get()) break;
            mix(key, frame.instruction());
            if (frame.code() == module_call_.get()) mix(key, modules.emplace_back(frame.self()));
        }
        Ref<Place> place;
        if (const auto found = known_.find(key); found != known_.end()) place = found->second;
        else {
            const Object at = host.ATTRIBUTE(place)();
            place = c10::make_intrusive<Place>();
            place->site = at[0], place->when = at[1], place->op = Object::borrow(op);
            place->forward = forward, place->modules = modules;
            known_[key] = place;
        }
        if (!node || grad_mode) claim(place);
        return place;
    }

    void claim(const Ref<Place>& place) {
        const uint64_t stop = at::sequence_number::peek();
        // The autograd engine's own threads are first met here.
        Nodes& nodes = own_nodes(stop ? stop - 1 : 0);
        for (; nodes.next < stop; ++nodes.next) {
            if (nodes.makers.empty()) nodes.makers.resize(nodes_kept_);
            nodes.makers[nodes.next % nodes_kept_] = place;
        }
    }

    void enter_thread() { own_nodes(at::sequence_number::peek()); }

    Ref<Place> maker_of(const torch::autograd::Node& node) const {
        const uint64_t number = node.sequence_nr();
        for (const Nodes& nodes : nodes_)
            if (nodes.thread == node.thread_id() && number < nodes.next && nodes.next - number <= nodes.makers.size())
                return nodes.makers[number % nodes_kept_];
        return {};
    }

    // Another module may get its address.
    void module_freed(const void* module) { freed_.insert(module); }

  private:
    static constexpr size_t kMostPlaces = 100'000, kMostThreads = 16;

    struct Nodes {
        uint64_t thread, next;
        std::vector<Ref<Place>> makers;  // by sequence number, in a ring
    };

    static void mix(uint64_t& key, const void* pointer) {
        key = (key ^ reinterpret_cast<uintptr_t>(pointer)) * 0x9E3779B97F4A7C15;
        key ^= key >> 29;
    }

    Nodes& own_nodes(uint64_t next) {
        const uint64_t thread = at::RecordFunction::currentThreadId();
        for (Nodes& nodes : nodes_)
            if (nodes.thread == thread) return nodes;
        if (nodes_.size() == kMostThreads) {
            // The thread that has made the fewest is the least likely to be the one that trains.
            const auto fewest =
                std::min_element(nodes_.begin(), nodes_.end(), [](auto& a, auto& b) { return a.next < b.next; });
            const Nodes dropped = std::move(*fewest);
            nodes_.erase(fewest);
        }
        return nodes_.emplace_back(Nodes{thread, next, {}});
    }

    void forget() {
        // Dropping a place may run Python code, so that waits until the table is in order.
        std::vector<Ref<Place>> dropped;
        const bool all = known_.size() > kMostPlaces;
        for (auto each = known_.begin(); each != known_.end();) {
            const auto& modules = each->second->modules;
            if (all || std::any_of(modules.begin(), modules.end(), [&](auto module) { return freed_.count(module); })) {
                dropped.push_back(std::move(each->second));
                each = known_.erase(each);
            } else ++each;
        }
        freed_.clear();
    }

    Object module_call_, run_backward_, ignore_blocks_, own_blocks_, op_context_, thread_;
    uint64_t nodes_kept_;
    ska::flat_hash_map<uint64_t, Ref<Place>> known_;
    std::unordered_set<const void*> freed_;
    std::vector<Nodes> nodes_;
};

}  // namespace tensorsan
