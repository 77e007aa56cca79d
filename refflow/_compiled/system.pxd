cpdef unsigned long long thread_id() noexcept
cpdef new_instance(type base, type cls)
cpdef int call_address(long long function, long long argument, bint is_brief) noexcept
cpdef void store_float(long long address, int itemsize, double number) noexcept
