! Unformatted input and output of an array that the caller owns.

subroutine save_array(array, count) bind(c)
    use iso_c_binding
    integer(c_int), value :: count
    integer(c_int), intent(in) :: array(count)
    open (10, file='data', form='unformatted', status='replace')
    write (10) array
    close (10)
end subroutine

subroutine load_array(array, count) bind(c)
    use iso_c_binding
    integer(c_int), value :: count
    integer(c_int), intent(out) :: array(count)
    open (10, file='data', form='unformatted', status='old')
    read (10) array
    close (10)
end subroutine
