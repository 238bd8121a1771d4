// What each storage holds. A value gets its Python object only when Python asks for it.
#pragma once

#include <ATen/core/TensorBase.h>

#include <array>

#include "../../../_census/native/api.h"
#include "places.h"

namespace tensorsan {

constexpr i64 kUnknown = -1;
constexpr int kData = 0;
constexpr Counts finite_up_to(double most) { return {0, 0, 0, kUnknown, kUnknown, kUnknown, most, kUnknown}; }

inline Counts counts_from(const Object& counts) {
    auto at = [&](int field) { return counts[field].integer(); };
    return {at(0), at(1), at(2), at(3), at(4), at(5), counts[6].real(), at(7)};
}

// A dtype that can hold a non-finite value.
struct Format {
    Object dtype;
    u64 code;
    bool is_complex, is_narrow, is_provable;
    double max;
    i64 bits;
};

struct Value : c10::intrusive_ptr_target {
    const Format* format = nullptr;  // null for integers and booleans
    c10::SmallVector<i64, 5> shape;
    i64 size = 1;
    int basis = kData;
    Ref<Place> place;
    u64 serial = 0;  // 0 for one of Python's

    Counts counts = finite_up_to(0);
    bool counted = false;
    bool suspect = false;  // once counted: it is not finite, or is integers that were worked out from such a value

    // While its census is under way. There is no ticket until that has been launched.
    bool waiting = false;
    i64 ticket = -1;
    int device = 0;
    Ref<Value> source;  // what it is a copy of, until it has that one's census

    PyObject* allocation = nullptr;  // the plan of the `empty` or `zeros` that made it, if it is still to be counted
    i64 step = 0;                    // of the allocation

    Object object;
    bool is_pythons = false;  // Python will settle its object, and the census is then read from there

    // Several are made for each op, and die in bursts, which the heap handles badly. The GIL is the lock.
    static inline std::vector<void*>& spare = *new std::vector<void*>;
    static void* operator new(size_t size) {
        if (spare.empty()) return ::operator new(size);
        void* memory = spare.back();
        return spare.pop_back(), memory;
    }
    static void operator delete(void* memory) {
        spare.size() < 4096 ? spare.push_back(memory) : ::operator delete(memory);
    }

    bool finite() const { return counted && !suspect; }

    void settle(const Counts& found) {
        counts = found, counted = true, waiting = false, source = {};
        suspect = found.nan || found.posinf || found.neginf;
    }

    void read_object() {
        if (counted || !is_pythons || !object.ATTRIBUTE(counted).is_true()) return;
        settle(counts_from(object.ATTRIBUTE(counts)));
        suspect = object.ATTRIBUTE(suspect).is_true();
    }
};

class Values {
  public:
    explicit Values(const Object& host)
        : new_value_(host.ATTRIBUTE(new_value)), counts_type_(host.ATTRIBUTE(counts_type)) {
        const Object rows = host.ATTRIBUTE(formats);
        for (Py_ssize_t i = 0; i < rows.size(); ++i) {
            const Object row = rows[i];
            formats_.at(scalar_type_of(row[0])) =
                Format{row[0],           u64(row[1].integer()), row[2].is_true(), row[3].is_true(),
                       row[4].is_true(), row[5].real(),         row[6].integer()};
        }
        integers_ = from_object(host.ATTRIBUTE(integers)), booleans_ = from_object(host.ATTRIBUTE(booleans));
    }

    // A `torch.dtype` begins with its number.
    static size_t scalar_type_of(const Object& dtype) {
        return size_t(*reinterpret_cast<c10::ScalarType*>(dtype.get() + 1));
    }

    const Format* format_of(const at::TensorBase& tensor) const {
        const Format& format = formats_[size_t(tensor.scalar_type())];
        return format.dtype ? &format : nullptr;
    }

    const Ref<Value>& stand_in(const at::TensorBase& tensor) const {
        return tensor.scalar_type() == at::kBool ? booleans_ : integers_;
    }

    struct Found {
        bool known;
        Ref<Value> value;  // null if only Python can tell what the storage holds
    };

    Found find(c10::StorageImpl* storage) {
        const auto found = entries_.find(storage);
        if (found == entries_.end()) return {false, {}};
        if (found->second.value || !found->second.pythons) return {true, found->second.value};
        const Object object = found->second.pythons();
        const Ref<Value> value = object ? from_object(object) : Ref<Value>();
        // A non-finite value must die with its tensor, and entries outlive those.
        if (value && value->finite()) set(storage, value);
        return {true, value};
    }

    void set(c10::StorageImpl* storage, Ref<Value> value, Object pythons = {}) {
        if ((writes_ += pythons ? kWeightOfAnObject : 0) > sweep_at_) sweep();
        Entry& entry = entries_[storage];
        std::swap(entry.value, value), std::swap(entry.pythons, pythons);
        if (entry.storage._unsafe_get_target()) return;
        entry.storage = Ref<c10::StorageImpl>::reclaim_copy(storage);
        // Most storages die young. Dropping those while they are in the cache also keeps the heap compact.
        const auto older = entries_.find(std::exchange(young_[added_++ % young_.size()], storage));
        if (older != entries_.end() && older->second.storage.expired()) forget(older->first);
        else ++writes_;
    }

    void forget(c10::StorageImpl* storage) {
        const auto found = entries_.find(storage);
        if (found == entries_.end()) return;
        const Entry dropped = std::move(found->second);
        entries_.erase(found);
    }

    // The value that the hook has recorded, if Python's own record is not the later one.
    Value* own(c10::StorageImpl* storage) const {
        const auto found = entries_.find(storage);
        return found == entries_.end() ? nullptr : found->second.value.get();
    }

    const Object& object_of(Value& value) const {
        if (!value.object)
            value.object = new_value_(value.format ? value.format->dtype : Object(), tuple_from(value.shape),
                                      value.size, value.basis, value.place ? value.place->site : Object(),
                                      value.counted ? to_object(value.counts) : Object());
        return value.object;
    }

    void settle(Value& value, const Counts& counts) const {
        value.settle(counts);
        if (value.object) value.object.ATTRIBUTE(settle)(to_object(counts));
    }

    void sweep() {
        // Dropping an entry may run Python code, so that waits until the table is in order.
        std::vector<Entry> dropped;
        for (auto each = entries_.begin(); each != entries_.end();) {
            if (each->second.storage.expired()) dropped.push_back(std::move(each->second)), each = entries_.erase(each);
            else ++each;
        }
        writes_ = 0, sweep_at_ = entries_.size() / 2 + kFewestWritesBetweenSweeps;
    }

  private:
    static constexpr size_t kFewestWritesBetweenSweeps = 256, kWeightOfAnObject = 8;

    struct Entry {
        // It keeps the address from being reused, but not the data from being freed.
        c10::weak_intrusive_ptr<c10::StorageImpl> storage{Ref<c10::StorageImpl>()};
        Ref<Value> value;
        Object pythons;  // a weak reference to Python's record, if that is a single value
    };

    Object to_object(const Counts& c) const {
        return counts_type_(c.nan, c.posinf, c.neginf, c.zero, c.subnormal, c.at_max, c.max_abs, c.first_bad);
    }

    Ref<Value> from_object(const Object& object) const {
        const auto value = c10::make_intrusive<Value>();
        if (const Object dtype = object.ATTRIBUTE(dtype)) value->format = &formats_.at(scalar_type_of(dtype));
        else if (object.ATTRIBUTE(format)) return {};
        value->size = object.ATTRIBUTE(size).integer(), value->basis = int(object.ATTRIBUTE(basis).integer());
        value->object = object, value->is_pythons = true;
        value->read_object();
        return value;
    }

    Object new_value_, counts_type_;
    std::array<Format, size_t(c10::ScalarType::NumOptions)> formats_;
    Ref<Value> integers_, booleans_;
    ska::flat_hash_map<c10::StorageImpl*, Entry> entries_;
    std::array<c10::StorageImpl*, 96> young_{};
    size_t added_ = 0, writes_ = 0, sweep_at_ = kFewestWritesBetweenSweeps;
};

}  // namespace tensorsan
