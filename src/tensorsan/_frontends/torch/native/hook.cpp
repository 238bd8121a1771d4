// The Python module through which `hook.py` opens a trace and asks about it.
// `hook_build.py` compiles this against the user's own PyTorch.
#include "observer.h"
#include "results.h"

namespace tensorsan {
namespace {

template <class Pointer>
Pointer* pointer_in(const Object& address) {
    return reinterpret_cast<Pointer*>(address.integer());
}

template <class Kind>
Object open_as(const Object& args) {
    const at::CallbackHandle handle = at::addThreadLocalCallback(observer());
    at::removeCallback(handle);
    const auto trace = std::make_shared<Trace>();
    trace->recorder = std::make_shared<Kind>(args[0]);
    traces[handle] = trace;
    return to_python(handle);
}

Object open(const Object& args) { return open_as<Recorder>(args); }
Object open_results(const Object& args) { return open_as<ResultRecorder>(args); }

Object close(const Object& args) {
    if (const auto entry = traces.extract(args[0].integer()))
        entry.mapped()->open = false, entry.mapped()->recorder.reset();
    return {};
}

Object leave(const Object& args) {
    if (entered_handle() == at::CallbackHandle(args[0].integer())) at::removeCallback(entered_handle());
    return {};
}

Object enter(const Object& args) {
    if (entered_handle() == at::CallbackHandle(args[0].integer())) return {};
    at::RecordFunctionTLS state = at::get_record_function_tls_();
    state.sorted_tls_callbacks_.emplace_back(observer(), args[0].integer());
    at::set_record_function_tls_(state);
    return {};
}

Object is_active(const Object& args) {
    const bool hidden = thread.op.function || thread.in_python;
    return to_python(!hidden && entered_handle() == at::CallbackHandle(args[0].integer()));
}

Object has_entered(const Object& args) { return to_python(entered_handle() == at::CallbackHandle(args[0].integer())); }

Object watch_other_threads(const Object& args) {
    Py_XSETREF(on_other_thread, args[0].release());
    ++listeners_added;
    return to_python(
        at::addGlobalCallback(at::RecordFunctionCallback(any_op_begins).scopes({at::RecordScope::FUNCTION})));
}

Object stop_watching(const Object& args) { return at::removeCallback(args[0].integer()), Object(); }

Object scalar_type(const Object& args) { return to_python(Values::scalar_type_of(args[0])); }

// These take a trace's handle first, and do nothing once that is closed.

Object get(Recorder& recorder, const Object& args) {
    const auto value = Ref<Value>::reclaim_copy(recorder.values.own(pointer_in<c10::StorageImpl>(args[1])));
    if (!value) return {};
    if (!value->allocation) return recorder.values.object_of(*value);
    return tuple_of(value->allocation, value->place->site, value->place->when, value->step);
}

Object set(Recorder& recorder, const Object& args) {
    return recorder.values.set(pointer_in<c10::StorageImpl>(args[1]), {}, args[2]), Object();
}

// For each tensor: the hook's own value, if one describes it whole.
std::vector<Ref<Value>> values_of(const Recorder& recorder, const Object& tensors) {
    std::vector<Ref<Value>> found(tensors.size());
    for (size_t i = 0; i < found.size(); ++i) {
        const Object object = tensors[i];
        const auto* tensor = object ? pointer_in<c10::TensorImpl>(object.ATTRIBUTE(_cdata)) : nullptr;
        if (!tensor || !is_dense(tensor->key_set()) || !tensor->has_storage()) continue;
        Value* value = recorder.values.own(tensor->storage().unsafeGetStorageImpl());
        if (value && value->serial && value->format && !value->allocation && value->size == tensor->numel())
            found[i] = Ref<Value>::reclaim_copy(value);
    }
    return found;
}

Object serials(Recorder& recorder, const Object& args) {
    return tuple_from(values_of(recorder, args[1]),
                      [](const Ref<Value>& value) { return value ? to_python(value->serial) : Object(); });
}

using Snapshot = std::vector<Ref<Value>>;

Object snapshot(Recorder& recorder, const Object& args) {
    auto free = [](PyObject* capsule) { delete static_cast<Snapshot*>(PyCapsule_GetPointer(capsule, nullptr)); };
    return Object::steal(PyCapsule_New(new Snapshot(values_of(recorder, args[1])), nullptr, free));
}

Object peaks(Recorder& recorder, const Object& args) {
    return tuple_from(*static_cast<Snapshot*>(PyCapsule_GetPointer(args[1].get(), nullptr)),
                      [&](const Ref<Value>& value) {
                          if (value && value->finite() && value->counts.at_max != kUnknown)
                              return to_python(value->counts.max_abs);
                          return value ? recorder.values.object_of(*value) : Object();
                      });
}

Object flush(Recorder& recorder, const Object&) { return recorder.censuses.flush(), Object(); }
Object collect(Recorder& recorder, const Object& args) {
    return recorder.censuses.collect(args[1].is_true()), Object();
}
Object length(Recorder& recorder, const Object&) { return to_python(recorder.tape.length()); }
Object end(Recorder& recorder, const Object&) { return to_python(recorder.tape.end()); }
Object emit_before(Recorder& recorder, const Object& args) {
    return to_python(recorder.tape.emit_before(args[1].integer()));
}
Object sweep(Recorder& recorder, const Object&) { return recorder.values.sweep(), Object(); }
Object forked(Recorder& recorder, const Object&) { return recorder.censuses.forked(), recorder.tape.clear(), Object(); }
Object enter_thread(Listener& recorder, const Object&) { return recorder.places.enter_thread(), Object(); }
Object module_freed(Listener& recorder, const Object& args) {
    return recorder.places.module_freed(pointer_in<void>(args[1])), Object();
}

Object claim(Listener& recorder, const Object& args) {
    const auto place = c10::make_intrusive<Place>();
    place->site = args[1], place->op = args[2];
    return recorder.places.claim(place), Object();
}

Object maker_of_running_node(Listener& recorder, const Object&) {
    const auto node = torch::autograd::get_current_node();
    const Ref<Place> place = node ? recorder.places.maker_of(*node) : Ref<Place>();
    return place ? tuple_of(place->site, place->op) : Object();
}

template <auto function>
PyObject* exported(PyObject*, PyObject* tuple) {
    try {
        const Object args = Object::borrow(tuple);
        if constexpr (std::is_invocable_v<decltype(function), Object>) return to_python(function(args)).release();
        else {
            const auto found = traces.find(args[0].integer());
            if (found == traces.end()) Py_RETURN_NONE;
            const auto recorder = found->second->recorder;
            if constexpr (std::is_invocable_v<decltype(function), Listener&, Object>)
                return to_python(function(*recorder, args)).release();
            else return to_python(function(dynamic_cast<Recorder&>(*recorder), args)).release();
        }
    } catch (const PythonError&) {
    } catch (const std::exception& failure) {
        PyErr_SetString(PyExc_RuntimeError, failure.what());
    }
    return nullptr;
}

#define EXPORT(name) {#name, exported<name>, METH_VARARGS, nullptr}
PyMethodDef functions[] = {
    EXPORT(open),
    EXPORT(open_results),
    EXPORT(close),
    EXPORT(enter),
    EXPORT(leave),
    EXPORT(is_active),
    EXPORT(has_entered),
    EXPORT(get),
    EXPORT(set),
    EXPORT(flush),
    EXPORT(collect),
    EXPORT(length),
    EXPORT(end),
    EXPORT(sweep),
    EXPORT(emit_before),
    EXPORT(enter_thread),
    EXPORT(forked),
    EXPORT(claim),
    EXPORT(module_freed),
    EXPORT(scalar_type),
    EXPORT(serials),
    EXPORT(peaks),
    EXPORT(snapshot),
    EXPORT(maker_of_running_node),
    EXPORT(watch_other_threads),
    EXPORT(stop_watching),
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tensorsan_hook", nullptr, -1, functions};

}  // namespace
}  // namespace tensorsan

PyMODINIT_FUNC PyInit_tensorsan_hook() { return PyModule_Create(&tensorsan::definition); }
